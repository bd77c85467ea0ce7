#include "common/formats/array_header.h"

#include <ctype.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"

enum { MAGIC_BYTES = 4, NPY_MAX_HEADER_BYTES = 10000 /* as in NumPy */ };

rumor_status rumor_array_bytes_read(gzFile file, void *bytes, size_t size, const char *part,
                                    rumor_error *err)
{
    if (gzfread(bytes, 1, size, file) == size) {
        return RUMOR_OK;
    }
    int code;
    gzerror(file, &code);
    if (code == Z_ERRNO) {
        return rumor_fail(err, RUMOR_IO, "cannot read it: %m");
    }
    if (code != Z_OK && code != Z_BUF_ERROR) {
        return rumor_fail(err, RUMOR_INVALID, "its gzip data is damaged");
    }
    return rumor_fail(err, RUMOR_INVALID, "the file is cut short inside its %s", part);
}

static rumor_status too_many_dimensions(rumor_error *err)
{
    return rumor_fail(err, RUMOR_INVALID, "it has more dimensions than the limit of %d",
                      RUMOR_ARRAY_MAX_DIMS);
}

static rumor_status read_idx(gzFile file, uint8_t type, uint8_t dims, rumor_array_header *out,
                             rumor_error *err)
{
    static const struct {
        uint8_t code;
        rumor_dtype dtype;
    } types[] = {{0x08, RUMOR_UINT8}, {0x09, RUMOR_INT8}, {0x0B, RUMOR_INT16},
                 {0x0C, RUMOR_INT32}, {0x0D, RUMOR_FP32}, {0x0E, RUMOR_FP64}};
    for (size_t i = 0; i < RUMOR_COUNT(types); i++) {
        if (types[i].code == type) {
            out->dtype = types[i].dtype;
            out->element_size = rumor_dtype_size(out->dtype);
        }
    }
    if (out->element_size == 0) {
        return rumor_fail(err, RUMOR_INVALID, "not an IDX or .npy file: 0x%02x is no IDX type",
                          type);
    }
    if (dims > RUMOR_ARRAY_MAX_DIMS) {
        return too_many_dimensions(err);
    }
    out->big_endian = true;
    for (; out->dims < dims; out->dims++) {
        uint32_t extent;
        RUMOR_TRY(rumor_array_bytes_read(file, &extent, sizeof extent, "header", err));
        out->shape[out->dims] = be32toh(extent);
    }
    return RUMOR_OK;
}

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

/* Where the value of `key` starts in the text of a Python dict, or at "" if it has none. */
static const char *npy_value(const char *dict, const char *key)
{
    const char *found = strstr(dict, key);
    const char *colon = found ? strchr(found, ':') : NULL;
    return colon ? skip_spaces(colon + 1) : "";
}

static rumor_status bad_npy_header(const char *key, rumor_error *err)
{
    return rumor_fail(err, RUMOR_INVALID, "its .npy header has no valid '%s'", key);
}

static rumor_status parse_npy_type(const char *text, rumor_array_header *out, rumor_error *err)
{
    static const struct {
        char code[3];
        rumor_dtype dtype;
    } types[] = {{"f2", RUMOR_FP16},  {"f4", RUMOR_FP32},  {"f8", RUMOR_FP64},  {"i1", RUMOR_INT8},
                 {"i2", RUMOR_INT16}, {"i4", RUMOR_INT32}, {"i8", RUMOR_INT64}, {"u1", RUMOR_UINT8},
                 {"u2", RUMOR_INT32}, {"u4", RUMOR_INT64}, {"u8", RUMOR_FP64},  {"b1", RUMOR_BOOL}};
    if (*text == '[') {
        return rumor_fail(err, RUMOR_INVALID, "it holds records; save one array of plain numbers");
    }
    char quote = *text;
    if (quote != '\'' && quote != '"') {
        return bad_npy_header("descr", err);
    }
    const char *descr = text + 1;
    const char *code = descr + (*descr && strchr("<>|=", *descr));
    for (size_t i = 0; i < RUMOR_COUNT(types); i++) {
        if (strncmp(code, types[i].code, 2) == 0 && code[2] == quote) {
            out->dtype = types[i].dtype;
            out->element_size = (size_t)(code[1] - '0');
            out->widen_unsigned = code[0] == 'u' && out->element_size > 1;
            out->big_endian = *descr == '>';
            return RUMOR_OK;
        }
    }
    int length = 0;
    while (descr[length] != quote && descr[length] >= ' ' && descr[length] <= '~') {
        length++;
    }
    return rumor_fail(err, RUMOR_INVALID,
                      "its type '%.*s' is not supported; save it after .astype('float32')", length,
                      descr);
}

static rumor_status parse_npy_shape(const char *text, rumor_array_header *out, rumor_error *err)
{
    if (*text != '(') {
        return bad_npy_header("shape", err);
    }
    for (text = skip_spaces(text + 1); *text != ')'; text = skip_spaces(text + (*text == ','))) {
        if (!isdigit((unsigned char)*text)) {
            return bad_npy_header("shape", err);
        }
        if (out->dims == RUMOR_ARRAY_MAX_DIMS) {
            return too_many_dimensions(err);
        }
        char *end;
        out->shape[out->dims++] = strtoull(text, &end, 10);
        text = skip_spaces(end + (*end == 'L')); /* as Python 2 wrote it */
    }
    return RUMOR_OK;
}

static rumor_status read_npy(gzFile file, rumor_array_header *out, rumor_error *err)
{
    uint8_t rest[4]; /* "PY" and the version */
    RUMOR_TRY(rumor_array_bytes_read(file, rest, sizeof rest, "header", err));
    if (memcmp(rest, "PY", 2) != 0 || rest[2] < 1 || rest[2] > 3) {
        return rumor_fail(err, RUMOR_INVALID, "it is not in version 1, 2 or 3 of the .npy format");
    }
    uint32_t length = 0;
    RUMOR_TRY(rumor_array_bytes_read(file, &length, rest[2] == 1 ? 2 : 4, "header", err));
    length = le32toh(length);
    if (length > NPY_MAX_HEADER_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "its header is larger than the limit of %d bytes",
                          NPY_MAX_HEADER_BYTES);
    }
    char dict[NPY_MAX_HEADER_BYTES + 1];
    RUMOR_TRY(rumor_array_bytes_read(file, dict, length, "header", err));
    dict[length] = '\0';
    RUMOR_TRY(parse_npy_type(npy_value(dict, "descr"), out, err));
    const char *order = npy_value(dict, "fortran_order");
    out->column_major = strncmp(order, "True", 4) == 0;
    if (!out->column_major && strncmp(order, "False", 5) != 0) {
        return bad_npy_header("fortran_order", err);
    }
    return parse_npy_shape(npy_value(dict, "shape"), out, err);
}

rumor_status rumor_array_header_read(gzFile file, rumor_array_header *out, rumor_error *err)
{
    *out = (rumor_array_header){0};
    uint8_t magic[MAGIC_BYTES];
    RUMOR_TRY(rumor_array_bytes_read(file, magic, sizeof magic, "header", err));
    if (magic[0] == 0 && magic[1] == 0) {
        return read_idx(file, magic[2], magic[3], out, err);
    }
    if (memcmp(magic, "\x93NUM", MAGIC_BYTES) == 0) {
        return read_npy(file, out, err);
    }
    if (memcmp(magic, "PK\3\4", MAGIC_BYTES) == 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "this is a zip archive, such as .npz; save each array with numpy.save");
    }
    return rumor_fail(err, RUMOR_INVALID, "not an IDX or .npy file");
}
