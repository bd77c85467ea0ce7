/* Any bytes as a process's output. What is stored is bounded, harmless text with the same lines. */
#include <assert.h>
#include <stdint.h>
#include <string.h>

#include "common/utf8.h"
#include "coordinator/service/transcript.h"
#include "proto/tail.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static rumor_tail tail;
    memset(&tail, 0, sizeof tail);
    rumor_tail_add(&tail, (const char *)bytes, size);
    rumor_arena arena = {0};
    char *text = rumor_transcript_clean(&arena, tail.bytes, tail.size);
    assert(text && strlen(text) <= tail.size);
    rumor_transcript_hide(text, "0123456789abcdef");
    assert(!strstr(text, "01234567") && rumor_utf8_is_valid(text, strlen(text)));
    uint64_t newlines = 0;
    for (const char *next = text; *next; next++) {
        newlines += *next == '\n';
        assert((unsigned char)*next >= ' ' || *next == '\n' || *next == '\t');
        assert(*next != 0x7F && !rumor_utf8_starts_with_c1(next));
    }
    assert(size > RUMOR_TAIL_BYTES || newlines == tail.newlines);
    const char *end = rumor_transcript_end(text, 16);
    assert(strlen(end) <= 16 && rumor_utf8_is_valid(end, strlen(end)));
    const rumor_excerpt lines[] = {rumor_transcript_exception(text),
                                   rumor_transcript_last_line(text)};
    for (size_t i = 0; i < 2; i++) {
        assert(!memchr(lines[i].start, '\n', (size_t)lines[i].length));
    }
    rumor_arena_free(&arena);
    return 0;
}
