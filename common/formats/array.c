#include "common/formats/array.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/dtype.h"
#include "common/files.h"
#include "common/formats/array_header.h"
#include "common/macros.h"

enum { GZIP_BUFFER_BYTES = 1 << 17, FIRST_READ_BYTES = 1 << 20, TRANSPOSED_ROWS = 64 };

static rumor_status describe(const rumor_array_header *header, rumor_array *out, rumor_error *err)
{
    if (header->dims == 0) {
        return rumor_fail(err, RUMOR_INVALID, "it holds a single number, not a list of samples");
    }
    uint64_t features = 1;
    for (uint32_t i = 1; i < header->dims; i++) {
        if (__builtin_mul_overflow(features, header->shape[i], &features) ||
            features > RUMOR_ARRAY_MAX_FEATURES) {
            return rumor_fail(err, RUMOR_INVALID, "a sample has more values than the limit of %d",
                              RUMOR_ARRAY_MAX_FEATURES);
        }
    }
    if (features == 0) {
        return rumor_fail(err, RUMOR_INVALID, "its samples are empty");
    }
    *out = (rumor_array){header->shape[0], (uint32_t)features, header->dtype, NULL};
    return RUMOR_OK;
}

static rumor_status check_fits_memory(const rumor_array *array, rumor_error *err)
{
    double memory = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double size = (double)array->samples * array->features * (double)rumor_dtype_size(array->dtype);
    if (size > memory) {
        return rumor_fail(err, RUMOR_EXHAUSTED,
                          "its %.3g GB of samples do not fit this machine's %.3g GB of memory",
                          size / 1e9, memory / 1e9);
    }
    return RUMOR_OK;
}

/* The buffer grows as bytes arrive, so that a header alone cannot claim much memory. */
static rumor_status read_elements(gzFile file, size_t size, void **data, rumor_error *err)
{
    for (size_t done = 0; done < size;) {
        size_t room = RUMOR_MIN(size, RUMOR_MAX(2 * done, (size_t)FIRST_READ_BYTES));
        char *grown = realloc(*data, room);
        if (!grown) {
            return rumor_fail_memory(err, "its samples");
        }
        *data = grown;
        RUMOR_TRY(rumor_array_bytes_read(file, grown + done, room - done, "samples", err));
        done = room;
    }
    /* Reading on also makes zlib verify its checksum. */
    if (gzgetc(file) != -1) {
        return rumor_fail(err, RUMOR_INVALID, "it holds more data than its header says");
    }
    int code;
    gzerror(file, &code);
    return code == Z_OK ? RUMOR_OK : rumor_fail(err, RUMOR_INVALID, "its gzip data is damaged");
}

static void swap_bytes(uint8_t *data, size_t count, size_t width)
{
    for (uint8_t *element = data; count-- > 0; element += width) {
        for (size_t low = 0, high = width - 1; low < high; low++, high--) {
            uint8_t byte = element[low];
            element[low] = element[high];
            element[high] = byte;
        }
    }
}

static void widen_unsigned(void *to, const void *from, size_t count, size_t width)
{
    for (size_t i = 0; i < count; i++) {
        if (width == sizeof(uint16_t)) {
            ((int32_t *)to)[i] = ((const uint16_t *)from)[i];
        } else if (width == sizeof(uint32_t)) {
            ((int64_t *)to)[i] = ((const uint32_t *)from)[i];
        } else {
            ((double *)to)[i] = (double)((const uint64_t *)from)[i];
        }
    }
}

/* Where a sample's value stands when the dimensions after the first are reversed. */
static size_t reversed_position(const rumor_array_header *header, size_t feature)
{
    size_t position = 0;
    for (uint32_t i = header->dims - 1; i > 0; i--) {
        position = position * header->shape[i] + feature % header->shape[i];
        feature /= header->shape[i];
    }
    return position;
}

/* A few rows at a time, so that both sides stay in the cache. */
static void to_row_major(char *to, const rumor_array *from, const rumor_array_header *header)
{
    size_t width = rumor_dtype_size(from->dtype);
    for (size_t first = 0; first < from->samples; first += TRANSPOSED_ROWS) {
        size_t end = RUMOR_MIN(first + TRANSPOSED_ROWS, from->samples);
        for (size_t feature = 0; feature < from->features; feature++) {
            const char *column =
                (char *)from->data + reversed_position(header, feature) * from->samples * width;
            for (size_t row = first; row < end; row++) {
                memcpy(to + (row * from->features + feature) * width, column + row * width, width);
            }
        }
    }
}

static rumor_status read_samples(gzFile file, const rumor_array_header *header, rumor_array *array,
                                 rumor_error *err)
{
    RUMOR_TRY(check_fits_memory(array, err));
    size_t count = array->samples * array->features;
    RUMOR_TRY(read_elements(file, count * header->element_size, &array->data, err));
    if (count == 0) {
        return RUMOR_OK;
    }
    if (header->element_size > 1 && header->big_endian != (BYTE_ORDER == BIG_ENDIAN)) {
        swap_bytes(array->data, count, header->element_size);
    }
    if (header->widen_unsigned) {
        void *wide = calloc(count, rumor_dtype_size(array->dtype));
        if (!wide) {
            return rumor_fail_memory(err, "its samples");
        }
        widen_unsigned(wide, array->data, count, header->element_size);
        free(array->data);
        array->data = wide;
    }
    if (header->column_major) {
        void *rows = calloc(count, rumor_dtype_size(array->dtype));
        if (!rows) {
            return rumor_fail_memory(err, "its samples");
        }
        to_row_major(rows, array, header);
        free(array->data);
        array->data = rows;
    }
    return RUMOR_OK;
}

static rumor_status read_open_file(gzFile file, bool with_samples, rumor_array *out,
                                   rumor_error *err)
{
    rumor_array_header header;
    RUMOR_TRY(rumor_array_header_read(file, &header, err));
    RUMOR_TRY(describe(&header, out, err));
    return with_samples ? read_samples(file, &header, out, err) : RUMOR_OK;
}

static rumor_status read_file(const char *path, bool with_samples, rumor_array *out,
                              rumor_error *err)
{
    *out = (rumor_array){0};
    gzFile file = gzopen(path, "rbe"); /* which passes plain files through */
    if (!file) {
        return rumor_file_fail("open", path, err);
    }
    gzbuffer(file, GZIP_BUFFER_BYTES);
    rumor_status status = read_open_file(file, with_samples, out, err);
    gzclose(file);
    if (status != RUMOR_OK) {
        rumor_array_free(out);
        return rumor_fail_within(err, status, "%s", path);
    }
    return RUMOR_OK;
}

rumor_status rumor_array_read(const char *path, rumor_array *out, rumor_error *err)
{
    return read_file(path, true, out, err);
}

rumor_status rumor_array_peek(const char *path, rumor_array *out, rumor_error *err)
{
    return read_file(path, false, out, err);
}

void rumor_array_free(rumor_array *array)
{
    free(array->data);
    *array = (rumor_array){0};
}
