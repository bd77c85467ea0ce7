#include "db/store.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/files.h"
#include "common/log.h"
#include "common/macros.h"
#include "db/logs.h"
#include "db/metrics.h"
#include "db/migrate.h"

/* A restored copy has whatever mode the copying gave it, and SQLite's other files take that over.
 */
static void keep_private(const rumor_store *store)
{
    static const char *const suffixes[] = {"", "-wal", "-shm"};
    const char *file = sqlite3_db_filename(store->db, "main");
    for (size_t i = 0; file && *file && i < RUMOR_COUNT(suffixes); i++) {
        char path[PATH_MAX];
        if (rumor_path_print(path, NULL, "%s%s", file, suffixes[i]) == RUMOR_OK &&
            chmod(path, S_IRUSR | S_IWUSR) != 0 && errno != ENOENT) {
            rumor_log(RUMOR_LOG_WARNING,
                      "%s holds the jobs' tokens, but cannot be made private: %m", path);
        }
    }
}

rumor_status rumor_store_open(const char *path, rumor_store **out, rumor_error *err)
{
    *out = NULL;
    rumor_store *store = malloc(sizeof *store);
    if (!store) {
        return rumor_fail_memory(err, "the database");
    }
    rumor_status status = rumor_sql_open(store, path, err);
    if (status == RUMOR_OK) {
        status = rumor_migrate(store, rumor_migrations, err);
    }
    if (status != RUMOR_OK) {
        rumor_store_close(store);
        return status;
    }
    keep_private(store);
    *out = store;
    return RUMOR_OK;
}

void rumor_store_close(rumor_store *store)
{
    if (store) {
        rumor_sql_close(store);
    }
    free(store);
}

static rumor_status write_row(rumor_store *store, const rumor_job_row *row, rumor_error *err)
{
    return rumor_sql_run(store,
                         RUMOR_SQL_WITH("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
                                        " ON CONFLICT (key) DO UPDATE SET spec = excluded.spec,"
                                        " shrunk_to = excluded.shrunk_to",
                                        RUMOR_INTEGER(row->key), RUMOR_TEXT(row->spec->name),
                                        RUMOR_TEXT(row->id), RUMOR_TEXT(row->token),
                                        RUMOR_TEXT(row->link_secret), RUMOR_REAL(row->create_time),
                                        RUMOR_MESSAGE(row->spec), RUMOR_INTEGER(row->shrunk_to)),
                         err);
}

static rumor_status forget_epochs(rumor_store *store, int64_t job, int64_t up_to, rumor_error *err)
{
    RUMOR_TRY(rumor_sql_run(store,
                            RUMOR_SQL_WITH("DELETE FROM epochs WHERE job = ? AND number <= ?",
                                           RUMOR_INTEGER(job), RUMOR_INTEGER(up_to)),
                            err));
    return rumor_sql_run(store,
                         RUMOR_SQL_WITH("DELETE FROM topologies WHERE job = ?1 AND first_epoch <"
                                        " (SELECT max(first_epoch) FROM topologies"
                                        "  WHERE job = ?1 AND first_epoch <= ?2 + 1)",
                                        RUMOR_INTEGER(job), RUMOR_INTEGER(up_to)),
                         err);
}

static rumor_status write_epoch(rumor_store *store, const rumor_store_change *change,
                                rumor_error *err)
{
    Rumor__V1__EpochRecord record = *change->records.epoch;
    RUMOR_TRY(rumor_sql_run(store,
                            RUMOR_SQL_WITH("INSERT OR REPLACE INTO topologies SELECT ?1, ?2, ?3"
                                           " WHERE ?3 IS NOT (SELECT spec FROM topologies"
                                           "  WHERE job = ?1 ORDER BY first_epoch DESC LIMIT 1)",
                                           RUMOR_INTEGER(change->job), RUMOR_INTEGER(record.number),
                                           RUMOR_MESSAGE(record.topology)),
                            err));
    record.topology = NULL;
    RUMOR_TRY(rumor_sql_run(store,
                            RUMOR_SQL_WITH("INSERT INTO epochs VALUES (?, ?, ?, ?, ?)"
                                           " ON CONFLICT DO UPDATE SET record = excluded.record",
                                           RUMOR_INTEGER(change->job), RUMOR_INTEGER(record.number),
                                           RUMOR_REAL(change->epoch->time),
                                           RUMOR_MESSAGE(change->epoch), RUMOR_MESSAGE(&record)),
                            err));
    return forget_epochs(store, change->job, (int64_t)record.number - RUMOR_KEPT_EPOCHS, err);
}

static rumor_status write_keyed(rumor_store *store, const char *insert, int64_t job,
                                uint32_t number, const void *message, rumor_error *err)
{
    return rumor_sql_run(
        store,
        RUMOR_SQL_WITH(insert, RUMOR_INTEGER(job), RUMOR_INTEGER(number), RUMOR_MESSAGE(message)),
        err);
}

static rumor_status write_records(rumor_store *store, const rumor_store_change *change,
                                  rumor_error *err)
{
    const rumor_cluster_records *records = &change->records;
    if (records->cluster) {
        RUMOR_TRY(rumor_sql_run(store,
                                RUMOR_SQL_WITH("INSERT OR REPLACE INTO states VALUES (?, ?)",
                                               RUMOR_INTEGER(change->job),
                                               RUMOR_MESSAGE(records->cluster)),
                                err));
    }
    for (size_t i = 0; i < records->member_count; i++) {
        RUMOR_TRY(write_keyed(store, "INSERT OR REPLACE INTO assignments VALUES (?, ?, ?)",
                              change->job, records->members[i]->rank, records->members[i], err));
    }
    for (size_t i = 0; i < records->layout_count; i++) {
        RUMOR_TRY(write_keyed(store, "INSERT OR REPLACE INTO layouts VALUES (?, ?, ?)", change->job,
                              records->layouts[i]->shard, records->layouts[i], err));
    }
    return records->epoch ? write_epoch(store, change, err) : RUMOR_OK;
}

static rumor_status write_events(rumor_store *store, const rumor_store_change *change,
                                 rumor_error *err)
{
    int64_t newest = 0;
    for (size_t i = 0; i < change->event_count; i++) {
        newest = change->events[i]->id;
        RUMOR_TRY(write_keyed(store, "INSERT OR REPLACE INTO events VALUES (?, ?, ?)", change->job,
                              change->events[i]->id, change->events[i], err));
    }
    if (newest <= RUMOR_KEPT_EVENTS) {
        return RUMOR_OK;
    }
    return rumor_sql_run(store,
                         RUMOR_SQL_WITH("DELETE FROM events WHERE job = ? AND id <= ?",
                                        RUMOR_INTEGER(change->job),
                                        RUMOR_INTEGER(newest - RUMOR_KEPT_EVENTS)),
                         err);
}

static rumor_status write_change(rumor_store *store, const rumor_store_change *change,
                                 rumor_error *err)
{
    if (change->removes) {
        return rumor_sql_run(
            store, RUMOR_SQL_WITH("DELETE FROM jobs WHERE key = ?", RUMOR_INTEGER(change->job)),
            err);
    }
    if (change->row) {
        RUMOR_TRY(write_row(store, change->row, err));
    }
    RUMOR_TRY(write_records(store, change, err));
    RUMOR_TRY(write_events(store, change, err));
    if (change->log) {
        RUMOR_TRY(rumor_logs_write(store, change->job, change->log, err));
    }
    return rumor_metrics_write(store, change->job, change->points, change->point_count, err);
}

rumor_status rumor_store_commit(rumor_store *store, const rumor_store_change *first,
                                rumor_error *err)
{
    rumor_status status = rumor_sql_begin(store, err);
    for (const rumor_store_change *change = first; change && status == RUMOR_OK;
         change = change->next) {
        status = write_change(store, change, err);
    }
    status = rumor_sql_end(store, status, err);
    if (status != RUMOR_OK) {
        /* On a full disk the log may hold the only room there is: let the next commit reuse it. */
        rumor_sql_script(store, "PRAGMA wal_checkpoint", NULL);
    }
    return status;
}

rumor_status rumor_store_next_job(rumor_store *store, int64_t after, int64_t *key, rumor_error *err)
{
    return rumor_sql_integer(
        store, RUMOR_SQL_WITH("SELECT min(key) FROM jobs WHERE key > ?", RUMOR_INTEGER(after)), key,
        err);
}

static void *read_text(const rumor_sql_reader *reader, sqlite3_stmt *found)
{
    return rumor_sql_text(reader->arena, found, 0);
}

rumor_status rumor_store_read_id(rumor_store *store, rumor_arena *arena, const char **id,
                                 rumor_error *err)
{
    RUMOR_TRY(rumor_sql_first(store, RUMOR_SQL("SELECT id FROM coordinator"),
                              (rumor_sql_reader){arena, read_text, NULL}, (void *)id, err));
    return *id ? RUMOR_OK : rumor_fail(err, RUMOR_IO, "%s has lost its id", store->path);
}

rumor_status rumor_store_keep_certificate(rumor_store *store, rumor_arena *arena, const char **pem,
                                          rumor_error *err)
{
    RUMOR_TRY(rumor_sql_run(
        store,
        RUMOR_SQL_WITH("UPDATE coordinator SET certificate = ? WHERE certificate IS NULL",
                       RUMOR_TEXT(*pem)),
        err));
    RUMOR_TRY(rumor_sql_first(store, RUMOR_SQL("SELECT certificate FROM coordinator"),
                              (rumor_sql_reader){arena, read_text, NULL}, (void *)pem, err));
    return *pem ? RUMOR_OK : rumor_fail(err, RUMOR_IO, "%s has lost its id", store->path);
}

static void *read_row(const rumor_sql_reader *reader, sqlite3_stmt *found)
{
    rumor_arena *arena = reader->arena;
    rumor_job_row *row = RUMOR_NEW(arena, rumor_job_row, 1);
    if (!row) {
        return NULL;
    }
    *row = (rumor_job_row){
        .spec = rumor_sql_messages(arena, reader->type).read(reader, found),
        .key = sqlite3_column_int64(found, 1),
        .id = rumor_sql_text(arena, found, 2),
        .token = rumor_sql_text(arena, found, 3),
        .link_secret = rumor_sql_text(arena, found, 4),
        .create_time = sqlite3_column_double(found, 5),
        .shrunk_to = (uint32_t)sqlite3_column_int64(found, 6),
    };
    return row->spec && row->id && row->token && row->link_secret ? row : NULL;
}

static rumor_status read_records(rumor_store *store, int64_t job, rumor_arena *arena,
                                 rumor_cluster_records *records, rumor_error *err)
{
    RUMOR_TRY(rumor_sql_first(
        store, RUMOR_SQL_WITH("SELECT record FROM states WHERE job = ?", RUMOR_INTEGER(job)),
        rumor_sql_messages(arena, &rumor__v1__cluster_record__descriptor), &records->cluster, err));
    RUMOR_TRY(rumor_sql_list(store,
                             RUMOR_SQL_WITH("SELECT record FROM assignments WHERE job = ?"
                                            " ORDER BY rank",
                                            RUMOR_INTEGER(job)),
                             rumor_sql_messages(arena, &rumor__v1__member_record__descriptor),
                             &records->members, &records->member_count, err));
    RUMOR_TRY(rumor_sql_list(store,
                             RUMOR_SQL_WITH("SELECT record FROM layouts WHERE job = ?"
                                            " ORDER BY shard",
                                            RUMOR_INTEGER(job)),
                             rumor_sql_messages(arena, &rumor__v1__layout_record__descriptor),
                             &records->layouts, &records->layout_count, err));
    return rumor_store_read_epoch(store, job, 0, arena, &records->epoch, err);
}

rumor_status rumor_store_read_job(rumor_store *store, int64_t key, rumor_arena *arena,
                                  rumor_job_row *row, rumor_cluster_records *records,
                                  rumor_error *err)
{
    const rumor_job_row *found;
    RUMOR_TRY(rumor_sql_first(
        store,
        RUMOR_SQL_WITH("SELECT spec, key, id, token, link_secret, create_time, shrunk_to"
                       " FROM jobs WHERE key = ?",
                       RUMOR_INTEGER(key)),
        (rumor_sql_reader){arena, read_row, &rumor__v1__job_spec__descriptor}, &found, err));
    if (!found) {
        return rumor_fail(err, RUMOR_NOT_FOUND, "%s has no job %lld", store->path, (long long)key);
    }
    *row = *found;
    return read_records(store, key, arena, records, err);
}

rumor_status rumor_store_read_epoch(rumor_store *store, int64_t job, uint32_t number,
                                    rumor_arena *arena, Rumor__V1__EpochRecord **out,
                                    rumor_error *err)
{
    RUMOR_TRY(rumor_sql_first(store,
                              RUMOR_SQL_WITH("SELECT record FROM epochs WHERE job = ? AND number"
                                             " BETWEEN ? AND ? ORDER BY number DESC LIMIT 1",
                                             RUMOR_INTEGER(job), RUMOR_INTEGER(number),
                                             RUMOR_INTEGER(number ? number : UINT32_MAX)),
                              rumor_sql_messages(arena, &rumor__v1__epoch_record__descriptor), out,
                              err));
    if (!*out) {
        return RUMOR_OK;
    }
    return rumor_sql_first(
        store,
        RUMOR_SQL_WITH("SELECT spec FROM topologies WHERE job = ? AND first_epoch <= ?"
                       " ORDER BY first_epoch DESC LIMIT 1",
                       RUMOR_INTEGER(job), RUMOR_INTEGER((*out)->number)),
        rumor_sql_messages(arena, &rumor__v1__topology_spec__descriptor), &(*out)->topology, err);
}

#define PAGE_QUERY(literal, job, page)                                                             \
    RUMOR_SQL_WITH(literal, RUMOR_INTEGER(job), RUMOR_INTEGER((page).above),                       \
                   RUMOR_INTEGER((page).below), RUMOR_INTEGER((page).limit))

rumor_status rumor_store_list_events(rumor_store *store, int64_t job, rumor_store_page page,
                                     rumor_arena *arena, Rumor__V1__ListEventsResponse *out,
                                     rumor_error *err)
{
#define EVENTS "SELECT event FROM events WHERE job = ? AND id > ? AND id < ? ORDER BY id"
    const char *select = page.descending ? EVENTS " DESC LIMIT ?" : EVENTS " LIMIT ?";
    return rumor_sql_list(store, PAGE_QUERY(select, job, page),
                          rumor_sql_messages(arena, &rumor__v1__event__descriptor), &out->events,
                          &out->n_events, err);
}

rumor_status rumor_store_list_epochs(rumor_store *store, int64_t job, rumor_store_page page,
                                     rumor_arena *arena, Rumor__V1__ListEpochsResponse *out,
                                     rumor_error *err)
{
    return rumor_sql_list(store,
                          PAGE_QUERY("SELECT summary FROM epochs WHERE job = ? AND number > ?"
                                     " AND number < ? ORDER BY number LIMIT ?",
                                     job, page),
                          rumor_sql_messages(arena, &rumor__v1__epoch__descriptor), &out->epochs,
                          &out->n_epochs, err);
}

rumor_status rumor_store_read_metrics(rumor_store *store, int64_t job, double after,
                                      rumor_arena *arena, Rumor__V1__JobMetrics *out,
                                      rumor_error *err)
{
    RUMOR_TRY(rumor_metrics_read(store, job, after, arena, out, err));
    return rumor_sql_list(
        store,
        RUMOR_SQL_WITH("SELECT summary FROM epochs WHERE job = ? AND time > ? ORDER BY number",
                       RUMOR_INTEGER(job), RUMOR_REAL(after)),
        rumor_sql_messages(arena, &rumor__v1__epoch__descriptor), &out->epochs, &out->n_epochs,
        err);
}
