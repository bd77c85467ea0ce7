/* The safetensors reader. Whatever it accepts must lie inside the image and be writable again. */
#include <assert.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "common/formats/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void check_image(char *image, size_t size)
{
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
