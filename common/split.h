/* Splitting n items k ways: the first n mod k parts get one more. */
#ifndef RUMOR_COMMON_SPLIT_H
#define RUMOR_COMMON_SPLIT_H

#include <stddef.h>

/* Where part `index` starts; index == parts gives `items`. */
static inline size_t rumor_split_begin(size_t items, size_t parts, size_t index)
{
    size_t longer = items % parts;
    return index * (items / parts) + (index < longer ? index : longer);
}

static inline size_t rumor_split_count(size_t items, size_t parts, size_t index)
{
    return items / parts + (index < items % parts);
}

#endif
