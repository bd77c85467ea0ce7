/* The safetensors reader, and the checkpoint files on top of it. Whatever it accepts must lie
 * inside the image and be writable again. */
#include <assert.h>
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "worker/state/checkpoint.h"
#include "worker/state/seal.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void check_checkpoint(const void *image, size_t size)
{
    int memory = memfd_create("checkpoint", MFD_CLOEXEC);
    if (write(memory, image, size) != (ssize_t)size) {
        abort();
    }
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", memory);
    rumor_checkpoint_file file;
    rumor_error err;
    rumor_destination *folder = NULL;
    if (rumor_destination_open("/proc/self/fd", &folder, &err) != RUMOR_OK) {
        abort();
    }
    folder->patience_seconds = 60;
    if (rumor_checkpoint_file_open(folder, path, &file, &err) == RUMOR_OK) {
        assert(file.header.size == size && file.origin.shard < file.origin.shards);
        rumor_state state = {.facts = &(rumor_fact){.name = "the seed", .value = "0"},
                             .fact_count = 1};
        (void)rumor_checkpoint_file_verify(folder, &file, NULL, &err);
        (void)rumor_checkpoint_file_compare(folder, &file, &state, &err);
        (void)rumor_image_stretch(&file.header, &state.stretch, &err);
        for (size_t i = 0; i < file.frozen.count; i++) {
            const rumor_frozen_reference *reference = &file.frozen.references[i];
            assert(rumor_frozen_list_find(&file.frozen, reference->stored.name) == reference);
        }
        rumor_arena arena = {0};
        rumor_model_item *items = NULL;
        size_t count = 0;
        if (rumor_model_list_read(&file.header, &file.frozen, &arena, &items, &count, &err) ==
            RUMOR_OK) {
            for (size_t i = 0; i < count; i++) {
                assert(items[i].name && items[i].source);
                assert((items[i].group_size > 0) == (items[i].group_stride > 0));
            }
        }
        rumor_arena_free(&arena);
        rumor_checkpoint_file_close(&file);
    }
    (void)rumor_destination_close(folder);
    close(memory);
}

static void check_image(char *image, size_t size)
{
    check_checkpoint(image, size);
    rumor_safetensors file;
    if (rumor_safetensors_adopt(image, size, &file, &(rumor_error){0}) != RUMOR_OK) {
        return;
    }
    rumor_safetensors copy;
    if (rumor_safetensors_create(file.tensors, file.count, NULL, 0, &copy, NULL) != RUMOR_OK) {
        abort();
    }
    for (size_t i = 0; i < file.count; i++) {
        assert(rumor_safetensors_find(&file, file.tensors[i].name) == &file.tensors[i]);
        assert(copy.tensors[i].size == file.tensors[i].size);
        memcpy(copy.tensors[i].data, file.tensors[i].data, file.tensors[i].size);
    }
    /* Again with the checksums put right, which every edit spoils. */
    if (size >= file.header_size + sizeof(rumor_seal)) {
        rumor_seal_image(&file);
        check_checkpoint(file.bytes, size);
    }
    rumor_safetensors_free(&copy);
    rumor_safetensors_free(&file);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (size == 0) {
        return 0;
    }
    check_image(memcpy(malloc(size), bytes, size), size);
    /* Again with the header's length put right, which most edits of the header spoil. */
    const uint8_t *end = size > 8 ? memrchr(bytes + 8, '}', size - 8) : NULL;
    if (end) {
        uint64_t length = htole64((uint64_t)(end + 1 - bytes) - 8);
        char *image = memcpy(malloc(size), bytes, size);
        check_image(memcpy(image, &length, sizeof length), size);
    }
    return 0;
}
