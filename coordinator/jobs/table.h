/* A growing map from texts to numbers. It keeps only each text's 64-bit hash. */
#ifndef RUMOR_COORDINATOR_JOBS_TABLE_H
#define RUMOR_COORDINATOR_JOBS_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zero is an empty table. */
typedef struct {
    struct rumor_table_entry *entries;
    size_t capacity;
    size_t count;
} rumor_table;

/* Never 0. */
uint64_t rumor_table_hash(const char *text);

void rumor_table_free(rumor_table *table);
bool rumor_table_get(const rumor_table *table, const char *text, uint32_t *value);
/* False when there is no memory. */
bool rumor_table_set(rumor_table *table, const char *text, uint32_t value);
/* The value of the text with this hash, which starts at 0. NULL when there is no memory. */
uint32_t *rumor_table_slot(rumor_table *table, uint64_t hash);

#endif
