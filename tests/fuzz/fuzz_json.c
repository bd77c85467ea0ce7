/* Any bytes as a request of any method, in JSON or binary, chosen by the first byte. What is
 * accepted must print as JSON that reads back the same; a refusal must be fit to send. Reading in
 * pieces, as large texts are, must agree with reading a tree. */
#include <assert.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "proto/json_reader.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void check_round_trip(rumor_arena *arena, const ProtobufCMessage *message)
{
    char *once = rumor_json_print(message, false);
    void *again = NULL;
    assert(once);
    rumor_status status =
        rumor_json_parse(arena, message->descriptor, once, strlen(once), (void *)&again, NULL);
    assert(status == RUMOR_OK);
    char *twice = rumor_json_print(again, false);
    assert(strcmp(once, twice) == 0);
    free(once);
    free(twice);
}

static void check_refusal(rumor_status status, const rumor_error *err)
{
    json_t *text = json_string(err->message);
    assert(status == RUMOR_INVALID && text);
    json_decref(text);
}

/* `whole` is NULL if the text was refused. */
static void check_pieces(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                         const char *text, size_t size, const void *whole)
{
    size_t skipped = rumor_utf8_mark_size(text, size);
    void *message = NULL;
    rumor_error err;
    rumor_status status = rumor_json_parse_pieces(arena, type, text + skipped, size - skipped,
                                                  (void *)&message, &err);
    if (status != RUMOR_OK) {
        /* Jansson overlooks a NUL right after a number or a word. */
        assert(!whole || memchr(text, '\0', size));
        check_refusal(status, &err);
        return;
    }
    assert(whole);
    char *texts[] = {rumor_json_print(whole, false), rumor_json_print(message, false)};
    assert(strcmp(texts[0], texts[1]) == 0);
    free(texts[0]);
    free(texts[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (size == 0) {
        return 0;
    }
    const ProtobufCServiceDescriptor *service = &rumor__v1__coordinator__descriptor;
    /* So that a seed which starts with a space is a job in JSON. */
    unsigned choice = bytes[0] ^ (unsigned)' ';
    const ProtobufCMessageDescriptor *type =
        service->methods[choice / 2 % service->n_methods].input;
    rumor_arena arena = {0};
    rumor_error err;
    void *message = NULL;
    rumor_status status =
        choice % 2 ? rumor_proto_parse(&arena, type, bytes + 1, size - 1, (void *)&message, &err)
                   : rumor_json_parse(&arena, type, (const char *)bytes + 1, size - 1,
                                      (void *)&message, &err);
    if (status == RUMOR_OK) {
        check_round_trip(&arena, message);
    } else {
        check_refusal(status, &err);
    }
    if (choice % 2 == 0) {
        check_pieces(&arena, type, (const char *)bytes + 1, size - 1, message);
    }
    rumor_arena_free(&arena);
    return 0;
}
