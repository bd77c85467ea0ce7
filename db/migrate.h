/* The database's format, and bringing a file up to it. */
#ifndef RUMOR_DB_MIGRATE_H
#define RUMOR_DB_MIGRATE_H

#include "db/sql.h"

enum { RUMOR_APPLICATION_ID = 0x524D4F52 /* "RMOR" */ };

/* db/migrations/ in order, embedded by mk/web.mk and ending with NULL. A file's `user_version` is
 * how many of them it has had. */
extern const char *const rumor_migrations[];

/* Apply those that the file lacks, all or none. Another program's file, or one from a newer Rumor,
 * is refused and not touched. */
rumor_status rumor_migrate(rumor_sql *sql, const char *const *migrations, rumor_error *err);

#endif
