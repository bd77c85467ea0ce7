#include "coordinator/jobs/table.h"

#include <stdlib.h>

#include "common/random.h"

struct rumor_table_entry {
    uint64_t hash; /* 0: free */
    uint32_t value;
};

uint64_t rumor_table_hash(const char *text)
{
    uint64_t hash = 0;
    for (; *text; text++) {
        uint64_t state = hash ^ (unsigned char)*text;
        hash = rumor_random_next(&state);
    }
    return hash ? hash : 1;
}

void rumor_table_free(rumor_table *table)
{
    free(table->entries);
    *table = (rumor_table){0};
}

static struct rumor_table_entry *probe(const rumor_table *table, uint64_t hash)
{
    size_t at = hash & (table->capacity - 1);
    while (table->entries[at].hash && table->entries[at].hash != hash) {
        at = (at + 1) & (table->capacity - 1);
    }
    return &table->entries[at];
}

static bool grow(rumor_table *table)
{
    rumor_table grown = {.capacity = table->capacity ? 2 * table->capacity : 16,
                         .count = table->count};
    grown.entries = calloc(grown.capacity, sizeof *grown.entries);
    if (!grown.entries) {
        return false;
    }
    for (size_t i = 0; i < table->capacity; i++) {
        if (table->entries[i].hash) {
            *probe(&grown, table->entries[i].hash) = table->entries[i];
        }
    }
    free(table->entries);
    *table = grown;
    return true;
}

bool rumor_table_get(const rumor_table *table, const char *text, uint32_t *value)
{
    if (table->count == 0) {
        return false;
    }
    const struct rumor_table_entry *entry = probe(table, rumor_table_hash(text));
    *value = entry->value;
    return entry->hash != 0;
}

uint32_t *rumor_table_slot(rumor_table *table, uint64_t hash)
{
    if (2 * table->count >= table->capacity && !grow(table)) {
        return NULL;
    }
    struct rumor_table_entry *entry = probe(table, hash);
    table->count += entry->hash == 0;
    entry->hash = hash;
    return &entry->value;
}

bool rumor_table_set(rumor_table *table, const char *text, uint32_t value)
{
    uint32_t *slot = rumor_table_slot(table, rumor_table_hash(text));
    if (slot) {
        *slot = value;
    }
    return slot != NULL;
}
