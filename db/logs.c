#include "db/logs.h"

#include "db/store.h"

static rumor_status forget_oldest(rumor_sql *sql, int64_t job, rumor_error *err)
{
    return rumor_sql_run(
        sql,
        RUMOR_SQL_WITH("DELETE FROM logs WHERE job = ?1 AND revision <="
                       " (SELECT revision FROM logs WHERE job = ?1"
                       "  ORDER BY revision DESC LIMIT 1 OFFSET ?2)"
                       " AND revision NOT IN (SELECT revision FROM logs WHERE job = ?1 AND failed"
                       "  ORDER BY revision DESC LIMIT ?3)",
                       RUMOR_INTEGER(job), RUMOR_INTEGER(RUMOR_KEPT_LOGS),
                       RUMOR_INTEGER(RUMOR_KEPT_FAILED_LOGS)),
        err);
}

rumor_status rumor_logs_write(rumor_sql *sql, int64_t job, const Rumor__V1__Log *log,
                              rumor_error *err)
{
    /* A worker knows its own cause best, and a tail that comes after the ending is an older one. */
#define HAS_NEWER_OUTPUT "excluded.output != '' AND excluded.exited >= exited"
    RUMOR_TRY(rumor_sql_run(
        sql,
        RUMOR_SQL_WITH(
            "INSERT INTO logs VALUES (?1, ?2,"
            "  (SELECT coalesce(max(revision), 0) + 1 FROM logs WHERE job = ?1),"
            "  nullif(?3, -1), ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)"
            " ON CONFLICT DO UPDATE SET revision = excluded.revision, time = excluded.time,"
            "  rank = coalesce(excluded.rank, rank), failed = failed OR excluded.failed,"
            "  exited = exited OR excluded.exited,"
            "  cause = iif(cause = '' OR excluded.traceback != '', excluded.cause, cause),"
            "  traceback = iif(excluded.traceback != '', excluded.traceback, traceback),"
            "  output = iif(" HAS_NEWER_OUTPUT ", excluded.output, output),"
            "  earlier_lines = iif(" HAS_NEWER_OUTPUT ", excluded.earlier_lines, earlier_lines)",
            RUMOR_INTEGER(job), RUMOR_INTEGER((int64_t)log->process_id),
            RUMOR_INTEGER(log->has_rank_case ? (int64_t)log->rank : -1), RUMOR_INTEGER(log->pid),
            RUMOR_REAL(log->time), RUMOR_INTEGER((int64_t)log->earlier_lines),
            RUMOR_INTEGER(log->failed), RUMOR_INTEGER(log->exited), RUMOR_TEXT(log->host),
            RUMOR_TEXT(log->cause), RUMOR_TEXT(log->traceback), RUMOR_TEXT(log->output)),
        err));
    return forget_oldest(sql, job, err);
}

static void *read_log(const rumor_sql_reader *reader, sqlite3_stmt *row)
{
    Rumor__V1__Log *log = rumor_message_new(reader->arena, reader->type);
    if (!log) {
        return NULL;
    }
    int column = 0;
    log->process_id = (uint64_t)sqlite3_column_int64(row, column++);
    log->revision = (uint32_t)sqlite3_column_int64(row, column++);
    if (sqlite3_column_type(row, column) != SQLITE_NULL) {
        log->has_rank_case = RUMOR__V1__LOG__HAS_RANK_RANK;
    }
    log->rank = (uint32_t)sqlite3_column_int64(row, column++);
    log->pid = (uint32_t)sqlite3_column_int64(row, column++);
    log->time = sqlite3_column_double(row, column++);
    log->earlier_lines = (uint64_t)sqlite3_column_int64(row, column++);
    log->failed = sqlite3_column_int(row, column++);
    log->exited = sqlite3_column_int(row, column++);
    log->host = rumor_sql_text(reader->arena, row, column++);
    log->cause = rumor_sql_text(reader->arena, row, column++);
    log->traceback = rumor_sql_text(reader->arena, row, column++);
    log->output = rumor_sql_text(reader->arena, row, column);
    return log->host && log->cause && log->traceback && log->output ? log : NULL;
}

rumor_status rumor_store_list_logs(rumor_store *store, int64_t job,
                                   const Rumor__V1__ListLogsRequest *which, rumor_arena *arena,
                                   Rumor__V1__ListLogsResponse *out, rumor_error *err)
{
#define LOGS                                                                                       \
    "SELECT process_id, revision, rank, pid, time, earlier_lines, failed, exited, host, cause,"    \
    " iif(?1, '', traceback), iif(?1, '', output) FROM logs WHERE job = ?2 AND revision > ?3"      \
    " AND (?4 < 0 OR rank = ?4)"
    const char *select = which->process_id ? LOGS " AND process_id = ?6 LIMIT ?5"
                                           : LOGS " AND ?6 = 0 ORDER BY revision LIMIT ?5";
    return rumor_sql_list(
        store,
        RUMOR_SQL_WITH(select, RUMOR_INTEGER(which->brief), RUMOR_INTEGER(job),
                       RUMOR_INTEGER(which->after),
                       RUMOR_INTEGER(which->has_rank_case ? (int64_t)which->rank : -1),
                       RUMOR_INTEGER(which->page_size), RUMOR_INTEGER((int64_t)which->process_id)),
        (rumor_sql_reader){arena, read_log, &rumor__v1__log__descriptor}, &out->logs, &out->n_logs,
        err);
}
