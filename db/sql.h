/* A SQLite connection, and statements as one call each. Private to db/. */
#ifndef RUMOR_DB_SQL_H
#define RUMOR_DB_SQL_H

#include <sqlite3.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

enum { RUMOR_SQL_STATEMENTS = 64 };

typedef struct rumor_store {
    sqlite3 *db;
    char *path;
    int lock_fd;
    struct {
        const char *text;
        sqlite3_stmt *statement;
    } prepared[RUMOR_SQL_STATEMENTS];
} rumor_sql;

typedef struct {
    enum {
        RUMOR_SQL_END,
        RUMOR_SQL_INTEGER,
        RUMOR_SQL_REAL,
        RUMOR_SQL_TEXT,
        RUMOR_SQL_MESSAGE
    } kind;
    int64_t integer;
    double real; /* NaN is NULL */
    const void *pointer;
} rumor_sql_value;

// clang-format off
#define RUMOR_INTEGER(value) {RUMOR_SQL_INTEGER, .integer = (value)}
#define RUMOR_REAL(value) {RUMOR_SQL_REAL, .real = (value)}
#define RUMOR_TEXT(value) {RUMOR_SQL_TEXT, .pointer = (value)}
#define RUMOR_MESSAGE(value) {RUMOR_SQL_MESSAGE, .pointer = (value)}
// clang-format on

/* `text` is a literal, since it is prepared once and found again by its address. */
typedef struct {
    const char *text;
    rumor_sql_value values[16];
} rumor_sql_query;

#define RUMOR_SQL(literal) (&(const rumor_sql_query){.text = (literal)})
#define RUMOR_SQL_WITH(literal, ...) (&(const rumor_sql_query){(literal), {__VA_ARGS__}})

/* NULL is a database in memory. A file is made for its owner alone, and locked against a second
 * rumor_sql_open. Close it also after a failure. */
rumor_status rumor_sql_open(rumor_sql *sql, const char *path, rumor_error *err);
/* A file that is there, beside whoever else has it open. */
rumor_status rumor_sql_open_shared(rumor_sql *sql, const char *path, rumor_error *err);
void rumor_sql_close(rumor_sql *sql);

rumor_status rumor_sql_script(rumor_sql *sql, const char *statements, rumor_error *err);
rumor_status rumor_sql_begin(rumor_sql *sql, rumor_error *err);
/* Commit if `status` is RUMOR_OK. Otherwise, or if that fails, roll back. */
rumor_status rumor_sql_end(rumor_sql *sql, rumor_status status, rumor_error *err);

rumor_status rumor_sql_run(rumor_sql *sql, const rumor_sql_query *query, rumor_error *err);
/* The first column of the one row. */
rumor_status rumor_sql_integer(rumor_sql *sql, const rumor_sql_query *query, int64_t *out,
                               rumor_error *err);

/* How a row becomes an item in the arena. `read` returns NULL when it cannot. */
typedef struct rumor_sql_reader {
    rumor_arena *arena;
    void *(*read)(const struct rumor_sql_reader *reader, sqlite3_stmt *row);
    const ProtobufCMessageDescriptor *type; /* NULL when the item is no message */
} rumor_sql_reader;

/* A copy of a column; NULL for NULL, or when memory runs out. */
char *rumor_sql_text(rumor_arena *arena, sqlite3_stmt *row, int column);
/* Reads the first column as a message of this type. */
rumor_sql_reader rumor_sql_messages(rumor_arena *arena, const ProtobufCMessageDescriptor *type);

/* `items` points to the caller's array of pointers, which is put in the arena. */
rumor_status rumor_sql_list(rumor_sql *sql, const rumor_sql_query *query, rumor_sql_reader reader,
                            void *items, size_t *count, rumor_error *err);
/* `item` points to the caller's pointer, which is NULL when there is no row. */
rumor_status rumor_sql_first(rumor_sql *sql, const rumor_sql_query *query, rumor_sql_reader reader,
                             void *item, rumor_error *err);

#endif
