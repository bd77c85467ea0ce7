/* Filling in a message's optional fields: those that stand alone in a `oneof has_FIELD`. */
#ifndef RUMOR_COMMON_DEFAULTS_H
#define RUMOR_COMMON_DEFAULTS_H

#include <protobuf-c/protobuf-c.h>

/* The oneof's case is the field's number. */
#define RUMOR_SET_FIELD(message, field, value)                                                     \
    ((message)->has_##field##_case =                                                               \
         protobuf_c_message_descriptor_get_field_by_name((message)->base.descriptor, #field)->id,  \
     (message)->field = (value))

#define RUMOR_DEFAULT_FIELD(message, field, value)                                                 \
    ((message)->has_##field##_case ? (void)0 : (void)RUMOR_SET_FIELD(message, field, value))

#endif
