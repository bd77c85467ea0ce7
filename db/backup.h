/* Copying a database that a coordinator may be using. */
#ifndef RUMOR_DB_BACKUP_H
#define RUMOR_DB_BACKUP_H

#include "common/error.h"

/* Fill the empty file `copy` with the database as of one commit, in the format that it has. Holds
 * no writer up. Not for the process that has the store open. */
rumor_status rumor_backup_write(const char *database, const char *copy, rumor_error *err);

#endif
