/* Checking binary messages before protobuf-c sees them. It would accept any bytes as text, and its
 * merging of a message field that comes again and again takes quadratic memory. */
#include <assert.h>
#include <string.h>

#include "common/utf8.h"
#include "proto/fields.h"
#include "proto/json.h"

typedef struct {
    const uint8_t *next;
    size_t left;
} wire;

static bool take_varint(wire *in, uint64_t *value)
{
    *value = 0;
    for (unsigned shift = 0; shift < 64 && in->left > 0; shift += 7) {
        uint8_t byte = *in->next++;
        in->left--;
        *value |= (uint64_t)(byte & 0x7FU) << shift;
        if (byte < 0x80U) {
            return true;
        }
    }
    return false;
}

/* `payload` is empty for a varint. */
static bool take_field(wire *in, unsigned *number, unsigned *wire_type, wire *payload)
{
    uint64_t tag;
    uint64_t size = 0;
    if (!take_varint(in, &tag) || tag > UINT32_MAX) {
        return false;
    }
    *number = (unsigned)(tag >> 3U);
    *wire_type = (unsigned)(tag & 7U);
    bool known = true;
    if (*wire_type == PROTOBUF_C_WIRE_TYPE_VARINT) {
        known = take_varint(in, &tag);
    } else if (*wire_type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED) {
        known = take_varint(in, &size);
    } else {
        known =
            *wire_type == PROTOBUF_C_WIRE_TYPE_64BIT || *wire_type == PROTOBUF_C_WIRE_TYPE_32BIT;
        size = *wire_type == PROTOBUF_C_WIRE_TYPE_64BIT ? 8 : 4;
    }
    if (!known || size > in->left) {
        return false;
    }
    *payload = (wire){in->next, size};
    *in = (wire){in->next + size, in->left - size};
    return true;
}

static rumor_status check_text(const rumor_field_path *path, wire text, rumor_error *err)
{
    if (memchr(text.next, '\0', text.left)) {
        return rumor_refuse_at(path, err, "the text holds a NUL character");
    }
    bool is_utf8 = rumor_utf8_is_valid((const char *)text.next, text.left);
    return is_utf8 ? RUMOR_OK : rumor_refuse_at(path, err, "the text is not UTF-8");
}

static rumor_status check_message(const rumor_field_path *path,
                                  const ProtobufCMessageDescriptor *type, wire in, rumor_error *err)
{
    uint64_t seen = 0;
    assert(type->n_fields <= 64);
    while (in.left > 0) {
        unsigned number;
        unsigned wire_type;
        wire payload;
        if (!take_field(&in, &number, &wire_type, &payload)) {
            return rumor_refuse_at(path, err, "not a protobuf %s", type->name);
        }
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field(type, number);
        if (!field || wire_type != PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED) {
            continue;
        }
        rumor_field_path here = {.parent = path, .field = field};
        if (field->type == PROTOBUF_C_TYPE_STRING) {
            RUMOR_TRY(check_text(&here, payload, err));
        } else if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
            uint64_t bit = UINT64_C(1) << (size_t)(field - type->fields);
            if (field->label != PROTOBUF_C_LABEL_REPEATED && seen & bit) {
                return rumor_refuse_at(&here, err, "given twice");
            }
            seen |= bit;
            RUMOR_TRY(check_message(&here, field->descriptor, payload, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_proto_parse(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                               const void *bytes, size_t size, void *out, rumor_error *err)
{
    RUMOR_TRY(check_message(NULL, type, (wire){bytes, size}, err));
    void *message = rumor_message_unpack(arena, type, bytes, size);
    if (!message) {
        return rumor_fail(err, RUMOR_INVALID, "not a protobuf %s", type->name);
    }
    memcpy(out, (void *)&message, sizeof message);
    return RUMOR_OK;
}
