#include "db/migrate.h"

#include <stdio.h>

static rumor_status read_version(rumor_sql *sql, int64_t known, int64_t *version, rumor_error *err)
{
    int64_t application;
    int64_t objects;
    RUMOR_TRY(rumor_sql_integer(sql, RUMOR_SQL("PRAGMA application_id"), &application, err));
    RUMOR_TRY(rumor_sql_integer(sql, RUMOR_SQL("PRAGMA user_version"), version, err));
    RUMOR_TRY(
        rumor_sql_integer(sql, RUMOR_SQL("SELECT count(*) FROM sqlite_schema"), &objects, err));
    bool empty = application == 0 && *version == 0 && objects == 0;
    if (!empty && (application != RUMOR_APPLICATION_ID || *version < 1)) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "%s is another program's SQLite database; name a new file", sql->path);
    }
    if (*version > known) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "%s was written by a newer Rumor: it has format %lld, and "
                          "version " RUMOR_VERSION " reads up to %lld",
                          sql->path, (long long)*version, (long long)known);
    }
    return RUMOR_OK;
}

static rumor_status apply(rumor_sql *sql, const char *const *migrations, int64_t version,
                          rumor_error *err)
{
    for (; migrations[version]; version++) {
        rumor_status status = rumor_sql_script(sql, migrations[version], err);
        if (status != RUMOR_OK) {
            return rumor_fail_within(err, status, "cannot upgrade to format %lld",
                                     (long long)version + 1);
        }
    }
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %lld",
             RUMOR_APPLICATION_ID, (long long)version);
    return rumor_sql_script(sql, stamp, err);
}

rumor_status rumor_migrate(rumor_sql *sql, const char *const *migrations, rumor_error *err)
{
    int64_t known = 0;
    while (migrations[known]) {
        known++;
    }
    int64_t version;
    RUMOR_TRY(read_version(sql, known, &version, err));
    /* FULL syncs the log at each commit, so what was acknowledged outlasts a power cut too. */
    RUMOR_TRY(rumor_sql_script(sql,
                               "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                               "PRAGMA journal_size_limit = 8388608; PRAGMA foreign_keys = ON",
                               err));
    if (version == known) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_sql_begin(sql, err));
    return rumor_sql_end(sql, apply(sql, migrations, version, err), err);
}
