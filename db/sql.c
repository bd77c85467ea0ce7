#include "db/sql.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/macros.h"

/* For a backup or a shell that holds the file for a moment. */
enum { BUSY_TIMEOUT_MS = 5000 };

static rumor_status explain(const rumor_sql *sql, rumor_error *err)
{
    int code = sqlite3_errcode(sql->db);
    int cause = sqlite3_system_errno(sql->db);
    if (code == SQLITE_FULL) {
        return rumor_fail(err, RUMOR_IO, "the disk that holds %s is full", sql->path);
    }
    if (code == SQLITE_NOTADB) {
        return rumor_fail(err, RUMOR_PRECONDITION, "%s is not a SQLite database; name a new file",
                          sql->path);
    }
    bool has_cause = (code == SQLITE_IOERR || code == SQLITE_CANTOPEN) && cause != 0;
    return rumor_fail(err, RUMOR_IO, "database %s: %s%s%s", sql->path, sqlite3_errmsg(sql->db),
                      has_cause ? ": " : "", has_cause ? strerror(cause) : "");
}

/* flock does not interfere with SQLite's own locks, so others can still read the file. */
static rumor_status lock_file(rumor_sql *sql, rumor_error *err)
{
    sql->lock_fd = open(sql->path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (sql->lock_fd >= 0 && flock(sql->lock_fd, LOCK_EX | LOCK_NB) == 0) {
        return RUMOR_OK;
    }
    if (errno == EWOULDBLOCK) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "%s is in use by another coordinator; stop that one or name another file",
                          sql->path);
    }
    return rumor_fail(err, RUMOR_IO, "cannot open the database %s: %s", sql->path, strerror(errno));
}

static rumor_status open_database(rumor_sql *sql, const char *path, bool locks, rumor_error *err)
{
    *sql = (rumor_sql){.path = strdup(path ? path : ":memory:"), .lock_fd = -1};
    if (!sql->path) {
        return rumor_fail_memory(err, "the database");
    }
    if (locks) {
        RUMOR_TRY(lock_file(sql, err));
    }
    /* The absolute path, so that a file named ":memory:" or "file:x" is a file like any other. */
    char *absolute = path ? realpath(path, NULL) : NULL;
    if (path && !absolute) {
        return rumor_fail(err, RUMOR_IO, "cannot open the database %s: %s", path, strerror(errno));
    }
    int code = sqlite3_open_v2(absolute ? absolute : sql->path, &sql->db,
                               SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL);
    free(absolute);
    if (code != SQLITE_OK) {
        return explain(sql, err);
    }
    sqlite3_busy_timeout(sql->db, BUSY_TIMEOUT_MS);
    return RUMOR_OK;
}

rumor_status rumor_sql_open(rumor_sql *sql, const char *path, rumor_error *err)
{
    return open_database(sql, path, path != NULL, err);
}

rumor_status rumor_sql_open_shared(rumor_sql *sql, const char *path, rumor_error *err)
{
    return open_database(sql, path, false, err);
}

void rumor_sql_close(rumor_sql *sql)
{
    for (size_t i = 0; i < RUMOR_COUNT(sql->prepared); i++) {
        sqlite3_finalize(sql->prepared[i].statement);
    }
    sqlite3_close(sql->db);
    /* Last, since closing any descriptor of a file drops the process's POSIX locks on it. */
    if (sql->lock_fd >= 0) {
        close(sql->lock_fd);
    }
    free(sql->path);
}

rumor_status rumor_sql_script(rumor_sql *sql, const char *statements, rumor_error *err)
{
    return sqlite3_exec(sql->db, statements, NULL, NULL, NULL) == SQLITE_OK ? RUMOR_OK
                                                                            : explain(sql, err);
}

rumor_status rumor_sql_begin(rumor_sql *sql, rumor_error *err)
{
    return rumor_sql_run(sql, RUMOR_SQL("BEGIN IMMEDIATE"), err);
}

rumor_status rumor_sql_end(rumor_sql *sql, rumor_status status, rumor_error *err)
{
    if (status == RUMOR_OK) {
        status = rumor_sql_run(sql, RUMOR_SQL("COMMIT"), err);
    }
    /* After some errors SQLite has rolled back by itself. */
    if (!sqlite3_get_autocommit(sql->db)) {
        rumor_sql_run(sql, RUMOR_SQL("ROLLBACK"), NULL);
    }
    return status;
}

static int bind_message(sqlite3_stmt *statement, int index, const ProtobufCMessage *message)
{
    /* One more, since a NULL pointer would bind NULL in place of an empty message. */
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + 1);
    if (!bytes) {
        return SQLITE_NOMEM;
    }
    return sqlite3_bind_blob64(statement, index, bytes, protobuf_c_message_pack(message, bytes),
                               free);
}

static int bind_value(sqlite3_stmt *statement, int index, const rumor_sql_value *value)
{
    switch (value->kind) {
    case RUMOR_SQL_INTEGER:
        return sqlite3_bind_int64(statement, index, value->integer);
    case RUMOR_SQL_REAL:
        return sqlite3_bind_double(statement, index, value->real);
    case RUMOR_SQL_TEXT:
        return sqlite3_bind_text(statement, index, value->pointer, -1, SQLITE_STATIC);
    default:
        return bind_message(statement, index, value->pointer);
    }
}

static rumor_status start(rumor_sql *sql, const rumor_sql_query *query, sqlite3_stmt **out,
                          rumor_error *err)
{
    size_t slot = 0;
    while (sql->prepared[slot].text && sql->prepared[slot].text != query->text) {
        slot++;
        assert(slot < RUMOR_COUNT(sql->prepared));
    }
    if (!sql->prepared[slot].text &&
        sqlite3_prepare_v3(sql->db, query->text, -1, SQLITE_PREPARE_PERSISTENT,
                           &sql->prepared[slot].statement, NULL) != SQLITE_OK) {
        return explain(sql, err);
    }
    sql->prepared[slot].text = query->text;
    *out = sql->prepared[slot].statement;
    for (size_t i = 0; i < RUMOR_COUNT(query->values) && query->values[i].kind; i++) {
        if (bind_value(*out, (int)i + 1, &query->values[i]) != SQLITE_OK) {
            return rumor_fail_memory(err, "a row of the database");
        }
    }
    return RUMOR_OK;
}

static rumor_status finish(const rumor_sql *sql, sqlite3_stmt *statement, int last_step,
                           rumor_error *err)
{
    bool fine = last_step == SQLITE_DONE || last_step == SQLITE_ROW;
    rumor_status status = fine ? RUMOR_OK : explain(sql, err);
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
    return status;
}

rumor_status rumor_sql_run(rumor_sql *sql, const rumor_sql_query *query, rumor_error *err)
{
    sqlite3_stmt *statement = NULL;
    RUMOR_TRY(start(sql, query, &statement, err));
    return finish(sql, statement, sqlite3_step(statement), err);
}

rumor_status rumor_sql_integer(rumor_sql *sql, const rumor_sql_query *query, int64_t *out,
                               rumor_error *err)
{
    sqlite3_stmt *statement = NULL;
    *out = 0;
    RUMOR_TRY(start(sql, query, &statement, err));
    int step = sqlite3_step(statement);
    if (step == SQLITE_ROW) {
        *out = sqlite3_column_int64(statement, 0);
    }
    return finish(sql, statement, step, err);
}

char *rumor_sql_text(rumor_arena *arena, sqlite3_stmt *row, int column)
{
    const char *text = (const char *)sqlite3_column_text(row, column);
    return text ? rumor_arena_strdup(arena, text) : NULL;
}

static void *read_message(const rumor_sql_reader *reader, sqlite3_stmt *row)
{
    const void *bytes = sqlite3_column_blob(row, 0);
    return rumor_message_unpack(reader->arena, reader->type, bytes ? bytes : "",
                                (size_t)sqlite3_column_bytes(row, 0));
}

rumor_sql_reader rumor_sql_messages(rumor_arena *arena, const ProtobufCMessageDescriptor *type)
{
    return (rumor_sql_reader){.arena = arena, .read = read_message, .type = type};
}

/* The array doubles whenever its length is a power of two. */
static bool push(rumor_arena *arena, void ***items, size_t *count, void *item)
{
    if ((*count & (*count - 1)) == 0) {
        void **grown = RUMOR_NEW(arena, void *, RUMOR_MAX(2 * *count, 1));
        if (!grown) {
            return false;
        }
        for (size_t i = 0; i < *count; i++) {
            grown[i] = (*items)[i];
        }
        *items = grown;
    }
    (*items)[(*count)++] = item;
    return true;
}

rumor_status rumor_sql_list(rumor_sql *sql, const rumor_sql_query *query, rumor_sql_reader reader,
                            void *items, size_t *count, rumor_error *err)
{
    sqlite3_stmt *statement = NULL;
    void **list = NULL;
    *count = 0;
    RUMOR_TRY(start(sql, query, &statement, err));
    int step;
    while ((step = sqlite3_step(statement)) == SQLITE_ROW) {
        void *item = reader.read(&reader, statement);
        if (!item || !push(reader.arena, &list, count, item)) {
            break;
        }
    }
    memcpy(items, (void *)&list, sizeof list);
    RUMOR_TRY(finish(sql, statement, step, err));
    if (step == SQLITE_ROW) {
        return rumor_fail(err, RUMOR_IO, "database %s: cannot read a %s; the file may be damaged",
                          sql->path, reader.type ? reader.type->short_name : "row");
    }
    return RUMOR_OK;
}

rumor_status rumor_sql_first(rumor_sql *sql, const rumor_sql_query *query, rumor_sql_reader reader,
                             void *item, rumor_error *err)
{
    void **items = NULL;
    size_t count;
    RUMOR_TRY(rumor_sql_list(sql, query, reader, (void *)&items, &count, err));
    void *first = count > 0 ? items[0] : NULL;
    memcpy(item, (void *)&first, sizeof first);
    return RUMOR_OK;
}
