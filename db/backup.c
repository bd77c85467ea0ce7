#include "db/backup.h"

#include "db/migrate.h"

static rumor_status copy_pages(rumor_sql *from, rumor_sql *to, rumor_error *err)
{
    int64_t application;
    RUMOR_TRY(rumor_sql_integer(from, RUMOR_SQL("PRAGMA application_id"), &application, err));
    if (application != RUMOR_APPLICATION_ID) {
        return rumor_fail(err, RUMOR_PRECONDITION, "%s is no coordinator's database", from->path);
    }
    /* In one step, which reads one snapshot. Several would start again after every commit. */
    sqlite3_backup *backup = sqlite3_backup_init(to->db, "main", from->db, "main");
    int code = backup ? sqlite3_backup_step(backup, -1) : sqlite3_errcode(to->db);
    sqlite3_backup_finish(backup);
    return code == SQLITE_DONE ? RUMOR_OK
                               : rumor_fail(err, RUMOR_IO, "cannot copy %s to %s: %s", from->path,
                                            to->path, sqlite3_errstr(code));
}

rumor_status rumor_backup_write(const char *database, const char *copy, rumor_error *err)
{
    rumor_sql from;
    rumor_status status = rumor_sql_open_shared(&from, database, err);
    if (status == RUMOR_OK) {
        rumor_sql to;
        status = rumor_sql_open_shared(&to, copy, err);
        status = status == RUMOR_OK ? copy_pages(&from, &to, err) : status;
        rumor_sql_close(&to);
    }
    rumor_sql_close(&from);
    return status;
}
