/* An image is a little-endian 64-bit length, a JSON header of that length, and the tensors. */
#include "common/formats/safetensors.h"

#include <endian.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/dtype.h"
#include "common/files.h"
#include "common/macros.h"

/* The header's limit is the format's own. */
enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000, WIDEST_ELEMENT = 8 };

static const char METADATA_KEY[] = "__metadata__";
static const char *const TYPE_NAMES[] = {
    [RUMOR_FP32] = "F32",  [RUMOR_BF16] = "BF16", [RUMOR_FP16] = "F16",      [RUMOR_FP64] = "F64",
    [RUMOR_INT64] = "I64", [RUMOR_INT32] = "I32", [RUMOR_INT16] = "I16",     [RUMOR_INT8] = "I8",
    [RUMOR_UINT8] = "U8",  [RUMOR_BOOL] = "BOOL", [RUMOR_COMPLEX64] = "C64",
};

/* False when the size overflows. */
static bool measure(const rumor_stored_tensor *tensor, size_t *size)
{
    *size = rumor_dtype_size(tensor->dtype);
    for (uint32_t i = 0; i < tensor->dims; i++) {
        if (__builtin_mul_overflow(*size, tensor->shape[i], size)) {
            return false;
        }
    }
    return *size <= SIZE_MAX / 4;
}

static rumor_status read_type(const char *name, rumor_dtype *out, rumor_error *err)
{
    for (size_t i = 0; i < RUMOR_COUNT(TYPE_NAMES); i++) {
        if (strcmp(name, TYPE_NAMES[i]) == 0) {
            *out = (rumor_dtype)i;
            return RUMOR_OK;
        }
    }
    return rumor_fail(err, RUMOR_INVALID, "the type %s is not supported", name);
}

static rumor_status read_shape(rumor_arena *arena, const json_t *list, rumor_stored_tensor *tensor,
                               rumor_error *err)
{
    uint64_t *shape = RUMOR_NEW(arena, uint64_t, json_array_size(list));
    if (!shape) {
        return rumor_fail_memory(err, "a shape");
    }
    tensor->shape = shape;
    tensor->dims = (uint32_t)json_array_size(list);
    bool valid = json_is_array(list);
    for (uint32_t i = 0; valid && i < tensor->dims; i++) {
        const json_t *extent = json_array_get(list, i);
        valid = json_is_integer(extent) && json_integer_value(extent) >= 0;
        shape[i] = (uint64_t)json_integer_value(extent);
    }
    if (!valid || !measure(tensor, &tensor->size)) {
        return rumor_fail(err, RUMOR_INVALID, "its shape is not a list of possible sizes");
    }
    return RUMOR_OK;
}

static rumor_status read_tensor(rumor_safetensors *file, size_t data_start, json_t *entry,
                                rumor_stored_tensor *tensor, rumor_error *err)
{
    const char *type;
    json_t *shape;
    json_int_t begin;
    json_int_t end;
    if (json_unpack(entry, "{s:s,s:o,s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets",
                    &begin, &end) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "it needs a dtype, a shape and two data_offsets");
    }
    RUMOR_TRY(read_type(type, &tensor->dtype, err));
    RUMOR_TRY(read_shape(&file->arena, shape, tensor, err));
    if (begin < 0 || end < begin || (size_t)(end - begin) != tensor->size) {
        return rumor_fail(err, RUMOR_INVALID, "its data_offsets do not span its %zu bytes",
                          tensor->size);
    }
    if ((size_t)end > file->size - data_start) {
        return rumor_fail(err, RUMOR_INVALID, "the file is cut short before its end");
    }
    tensor->offset = data_start + (size_t)begin;
    return RUMOR_OK;
}

static int by_position(const void *left, const void *right)
{
    const rumor_stored_tensor *a = *(const rumor_stored_tensor *const *)left;
    const rumor_stored_tensor *b = *(const rumor_stored_tensor *const *)right;
    if (a->offset != b->offset) {
        return a->offset < b->offset ? -1 : 1;
    }
    return (a->size > b->size) - (a->size < b->size);
}

/* The format allows neither gaps nor overlaps. */
static rumor_status check_coverage(rumor_safetensors *file, size_t data_start, rumor_error *err)
{
    const rumor_stored_tensor **sorted = file->by_offset =
        RUMOR_NEW(&file->arena, const rumor_stored_tensor *, file->count);
    if (!sorted) {
        return rumor_fail_memory(err, "a list of tensors");
    }
    for (size_t i = 0; i < file->count; i++) {
        sorted[i] = &file->tensors[i];
    }
    qsort((void *)sorted, file->count, sizeof *sorted, by_position);
    size_t position = data_start;
    for (size_t i = 0; i < file->count; i++) {
        if (sorted[i]->offset != position) {
            return rumor_fail(err, RUMOR_INVALID, "tensor '%s' overlaps another or follows a gap",
                              sorted[i]->name);
        }
        position += sorted[i]->size;
    }
    if (position != file->size) {
        return rumor_fail(err, RUMOR_INVALID, "%zu bytes follow the last tensor",
                          file->size - position);
    }
    return RUMOR_OK;
}

static rumor_status take_metadata(rumor_safetensors *file, json_t *header, rumor_error *err)
{
    file->metadata = json_incref(json_object_get(header, METADATA_KEY));
    json_object_del(header, METADATA_KEY);
    bool valid = !file->metadata || json_is_null(file->metadata) || json_is_object(file->metadata);
    const char *key;
    json_t *value;
    json_object_foreach(file->metadata, key, value)
    {
        valid = valid && json_is_string(value);
    }
    return valid ? RUMOR_OK
                 : rumor_fail(err, RUMOR_INVALID, "%s must hold only text", METADATA_KEY);
}

/* Turn file->index from the header into a map from each tensor's name to its number. */
static rumor_status index_header(rumor_safetensors *file, size_t data_start, rumor_error *err)
{
    RUMOR_TRY(take_metadata(file, file->index, err));
    file->tensors = RUMOR_NEW(&file->arena, rumor_stored_tensor, json_object_size(file->index));
    if (!file->tensors) {
        return rumor_fail_memory(err, "a list of tensors");
    }
    for (void *at = json_object_iter(file->index); at;
         at = json_object_iter_next(file->index, at)) {
        rumor_stored_tensor *tensor = &file->tensors[file->count];
        tensor->name = json_object_iter_key(at);
        rumor_status status =
            read_tensor(file, data_start, json_object_iter_value(at), tensor, err);
        if (status != RUMOR_OK) {
            return rumor_fail_within(err, status, "tensor '%s'", tensor->name);
        }
        json_t *number = json_integer((json_int_t)file->count++);
        if (json_object_iter_set_new(file->index, at, number) != 0) {
            return rumor_fail_memory(err, "a list of tensors");
        }
    }
    return check_coverage(file, data_start, err);
}

static uint64_t header_length(const void *bytes)
{
    uint64_t length;
    memcpy(&length, bytes, sizeof length);
    return le64toh(length);
}

/* `bytes` holds the first `known` of an image. */
static rumor_status read_header(rumor_safetensors *file, size_t known, rumor_error *err)
{
    const char *bytes = file->bytes;
    if (known >= 4 && memcmp(bytes, "PK\3\4", 4) == 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "this is a zip archive, as from torch.save, not a safetensors file; "
                          "write it with safetensors.torch.save_file");
    }
    if (known <= LENGTH_BYTES || bytes[LENGTH_BYTES] != '{') {
        return rumor_fail(err, RUMOR_INVALID, "this is not a safetensors file");
    }
    uint64_t length = header_length(bytes);
    if (length > MAX_HEADER_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "the header is larger than the limit of %d bytes",
                          MAX_HEADER_BYTES);
    }
    if (length > known - LENGTH_BYTES || known > file->size) {
        return rumor_fail(err, RUMOR_INVALID, "the file is cut short inside its header");
    }
    json_error_t problem = {0};
    file->index = json_loadb(bytes + LENGTH_BYTES, length, JSON_REJECT_DUPLICATES, &problem);
    /* Jansson gives no reason for most failed allocations. */
    if (!file->index && (!*problem.text || json_error_code(&problem) == json_error_out_of_memory)) {
        return rumor_fail_memory(err, "a safetensors header");
    }
    if (!file->index) {
        return rumor_fail(err, RUMOR_INVALID, "the header is not valid JSON at byte %d",
                          problem.position);
    }
    file->header_size = LENGTH_BYTES + length;
    return index_header(file, file->header_size, err);
}

static rumor_status read_header_or_free(rumor_safetensors *file, size_t known, rumor_error *err)
{
    rumor_status status = read_header(file, known, err);
    if (status != RUMOR_OK) {
        rumor_safetensors_free(file);
    }
    return status;
}

/* They are only ever written: no reader could convert them. */
static rumor_status refuse_complex_or_free(rumor_safetensors *file, rumor_error *err)
{
    for (size_t i = 0; i < file->count; i++) {
        if (file->tensors[i].dtype == RUMOR_COMPLEX64) {
            rumor_error_set(err, RUMOR_INVALID, "tensor '%s': the type C64 is not supported",
                            file->tensors[i].name);
            rumor_safetensors_free(file);
            return RUMOR_INVALID;
        }
    }
    return RUMOR_OK;
}

static rumor_status read_or_free(rumor_safetensors *file, rumor_error *err)
{
    RUMOR_TRY(read_header_or_free(file, file->size, err));
    for (size_t i = 0; i < file->count; i++) {
        file->tensors[i].data = (char *)file->bytes + file->tensors[i].offset;
    }
    return refuse_complex_or_free(file, err);
}

rumor_status rumor_safetensors_adopt_header(void *bytes, size_t header_size, size_t size,
                                            rumor_safetensors *out, rumor_error *err)
{
    *out = (rumor_safetensors){.bytes = bytes, .size = size};
    return read_header_or_free(out, header_size, err);
}

rumor_status rumor_safetensors_adopt(void *bytes, size_t size, rumor_safetensors *out,
                                     rumor_error *err)
{
    *out = (rumor_safetensors){.bytes = bytes, .size = size};
    return read_or_free(out, err);
}

static rumor_status map_file(int file, const char *path, rumor_safetensors *out, rumor_error *err)
{
    struct stat about;
    if (fstat(file, &about) != 0) {
        return rumor_file_fail("read", path, err);
    }
    if (!S_ISREG(about.st_mode) || about.st_size == 0) {
        return rumor_fail(err, RUMOR_INVALID, "%s is %s", path,
                          S_ISREG(about.st_mode) ? "empty" : "not a regular file");
    }
    void *bytes = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (bytes == MAP_FAILED) {
        return rumor_file_fail("map", path, err);
    }
    *out = (rumor_safetensors){.bytes = bytes, .size = (size_t)about.st_size, .mapped = true};
    rumor_status status = read_or_free(out, err);
    return status == RUMOR_OK ? status : rumor_fail_within(err, status, "%s", path);
}

rumor_status rumor_safetensors_open(const char *path, rumor_safetensors *out, rumor_error *err)
{
    *out = (rumor_safetensors){0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not block */
    if (file < 0) {
        return rumor_file_fail("open", path, err);
    }
    rumor_status status = map_file(file, path, out, err);
    close(file);
    return status;
}

rumor_status rumor_safetensors_open_header(const char *path, rumor_safetensors *out,
                                           rumor_error *err)
{
    *out = (rumor_safetensors){0};
    struct stat about;
    if (stat(path, &about) != 0) {
        return rumor_file_fail("open", path, err);
    }
    size_t size = (size_t)about.st_size;
    char start[LENGTH_BYTES];
    RUMOR_TRY(rumor_file_read_part(path, 0, sizeof start, start, err));
    uint64_t length = header_length(start);
    /* One byte more is enough to say what is wrong with a length past the limit. */
    size_t known = RUMOR_MIN(size, LENGTH_BYTES + (length > MAX_HEADER_BYTES ? 1 : length));
    void *bytes = malloc(known);
    if (!bytes) {
        return rumor_fail_memory(err, "a safetensors header");
    }
    rumor_status status = rumor_file_read_part(path, 0, known, bytes, err);
    if (status != RUMOR_OK) {
        free(bytes);
        return status;
    }
    status = rumor_safetensors_adopt_header(bytes, known, size, out, err);
    if (status == RUMOR_OK) {
        status = refuse_complex_or_free(out, err);
    }
    return status == RUMOR_OK ? status : rumor_fail_within(err, status, "%s", path);
}

/* NULL when memory runs out. The offsets are filled in by place_tensors. */
static json_t *describe(const rumor_stored_tensor *tensor)
{
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->dims; i++) {
        json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
    }
    return json_pack("{s:s,s:o}", "dtype", TYPE_NAMES[tensor->dtype], "shape", shape);
}

static rumor_status describe_all(json_t *header, const rumor_stored_tensor *tensors, size_t count,
                                 rumor_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const char *name = tensors[i].name;
        if (json_object_get(header, name)) {
            return rumor_fail(err, RUMOR_INVALID, "the tensor name '%s' is taken", name);
        }
        if (rumor_dtype_size(tensors[i].dtype) == 0 ||
            json_object_set_new(header, name, describe(&tensors[i])) != 0) {
            return rumor_fail(err, RUMOR_INVALID, "tensor %zu needs a known type and a UTF-8 name",
                              i);
        }
    }
    return RUMOR_OK;
}

/* Wider types go first, which aligns every tensor with no gaps. */
static rumor_status place_tensors(json_t *header, const rumor_stored_tensor *tensors, size_t count,
                                  size_t *total, rumor_error *err)
{
    for (size_t width = WIDEST_ELEMENT; width > 0; width /= 2) {
        for (size_t i = 0; i < count; i++) {
            if (rumor_dtype_size(tensors[i].dtype) != width) {
                continue;
            }
            size_t size;
            if (!measure(&tensors[i], &size) || *total > SIZE_MAX / 4) {
                return rumor_fail(err, RUMOR_INVALID, "tensor '%s' is too large", tensors[i].name);
            }
            json_int_t begin = (json_int_t)*total;
            json_t *span = json_pack("[II]", begin, begin + (json_int_t)size);
            json_object_set_new(json_object_get(header, tensors[i].name), "data_offsets", span);
            *total += size;
        }
    }
    return RUMOR_OK;
}

static rumor_status add_metadata(json_t *header, const rumor_metadata *metadata, size_t count,
                                 rumor_error *err)
{
    json_t *pairs = json_object();
    if (json_object_set_new(header, METADATA_KEY, pairs) != 0) {
        return rumor_fail_memory(err, "a safetensors header");
    }
    for (size_t i = 0; i < count; i++) {
        if (json_object_set_new(pairs, metadata[i].key, json_string(metadata[i].value)) != 0) {
            return rumor_fail(err, RUMOR_INVALID, "metadata entry %zu is not UTF-8 text", i);
        }
    }
    return RUMOR_OK;
}

static rumor_status build_image(const json_t *header, size_t data_size, bool has_data,
                                rumor_safetensors *out, rumor_error *err)
{
    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    size_t padded = (length + WIDEST_ELEMENT - 1) / WIDEST_ELEMENT * WIDEST_ELEMENT;
    size_t size = LENGTH_BYTES + padded + (has_data ? data_size : 0);
    char *bytes = calloc(1, size);
    if (!bytes) {
        return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate %zu bytes of tensors", size);
    }
    uint64_t stored_length = htole64(padded);
    memcpy(bytes, &stored_length, sizeof stored_length);
    memset(bytes + LENGTH_BYTES, ' ', padded);
    json_dumpb(header, bytes + LENGTH_BYTES, length, JSON_COMPACT);
    return has_data ? rumor_safetensors_adopt(bytes, size, out, err)
                    : rumor_safetensors_adopt_header(bytes, size, size + data_size, out, err);
}

static rumor_status create(const rumor_stored_tensor *tensors, size_t count,
                           const rumor_metadata *metadata, size_t metadata_count, bool has_data,
                           rumor_safetensors *out, rumor_error *err)
{
    *out = (rumor_safetensors){0};
    json_auto_t *header = json_object();
    size_t data_size = 0;
    RUMOR_TRY(add_metadata(header, metadata, metadata_count, err));
    RUMOR_TRY(describe_all(header, tensors, count, err));
    RUMOR_TRY(place_tensors(header, tensors, count, &data_size, err));
    if (metadata_count == 0) {
        json_object_del(header, METADATA_KEY);
    }
    return build_image(header, data_size, has_data, out, err);
}

rumor_status rumor_safetensors_create(const rumor_stored_tensor *tensors, size_t count,
                                      const rumor_metadata *metadata, size_t metadata_count,
                                      rumor_safetensors *out, rumor_error *err)
{
    return create(tensors, count, metadata, metadata_count, true, out, err);
}

rumor_status rumor_safetensors_create_header(const rumor_stored_tensor *tensors, size_t count,
                                             const rumor_metadata *metadata, size_t metadata_count,
                                             rumor_safetensors *out, rumor_error *err)
{
    return create(tensors, count, metadata, metadata_count, false, out, err);
}

void rumor_safetensors_free(rumor_safetensors *file)
{
    if (file->mapped) {
        munmap(file->bytes, file->size);
    } else {
        free(file->bytes);
    }
    json_decref(file->metadata);
    json_decref(file->index);
    rumor_arena_free(&file->arena);
    *file = (rumor_safetensors){0};
}

const rumor_stored_tensor *rumor_safetensors_find(const rumor_safetensors *file, const char *name)
{
    const json_t *number = json_object_get(file->index, name);
    return number ? &file->tensors[json_integer_value(number)] : NULL;
}

const char *rumor_safetensors_metadata(const rumor_safetensors *file, const char *key)
{
    return json_string_value(json_object_get(file->metadata, key));
}
