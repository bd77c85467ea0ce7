/* Opening database files: upgrades, and the files that are refused. */
#include <sys/stat.h>

#include "common/files.h"
#include "db/migrate.h"
#include "db/store.h"
#include "tests/unit/check.h"
#include "tests/unit/db/folder.h"

#define FIRST "CREATE TABLE notes (n); INSERT INTO notes VALUES (7)"
#define SECOND "ALTER TABLE notes ADD COLUMN m DEFAULT 2"

static rumor_status migrate(const char *path, const char *const *migrations, rumor_error *err)
{
    rumor_sql sql;
    rumor_status status = rumor_sql_open(&sql, path, err);
    if (status == RUMOR_OK) {
        status = rumor_migrate(&sql, migrations, err);
    }
    rumor_sql_close(&sql);
    return status;
}

static int64_t ask(const char *path, const char *query)
{
    rumor_sql sql;
    int64_t value;
    ASSERT_OK(rumor_sql_open(&sql, path, &err));
    ASSERT_OK(rumor_sql_integer(&sql, RUMOR_SQL(query), &value, &err));
    rumor_sql_close(&sql);
    return value;
}

static void assert_refused_untouched(const char *path, const char *words)
{
    char *before;
    char *after;
    size_t size_before;
    size_t size_after;
    rumor_store *store;
    ASSERT_OK(rumor_file_read(path, SIZE_MAX / 2, &before, &size_before, &err));
    ASSERT_FAILS(rumor_store_open(path, &store, &err), RUMOR_PRECONDITION, words);
    ASSERT_OK(rumor_file_read(path, SIZE_MAX / 2, &after, &size_after, &err));
    assert_int_equal(size_before, size_after);
    assert_memory_equal(before, after, size_before);
    free(before);
    free(after);
}

static void an_upgrade_runs_only_the_missing_migrations(void **state)
{
    ASSERT_OK(migrate(*state, (const char *[]){FIRST, NULL}, &err));
    for (int again = 0; again < 2; again++) {
        ASSERT_OK(migrate(*state, (const char *[]){FIRST, SECOND, NULL}, &err));
    }
    assert_int_equal(ask(*state, "PRAGMA user_version"), 2);
    assert_int_equal(ask(*state, "SELECT sum(n * m) FROM notes"), 14);
    assert_int_equal(ask(*state, "SELECT journal_mode = 'wal' FROM pragma_journal_mode"), 1);
}

static void a_failed_upgrade_leaves_the_old_format(void **state)
{
    ASSERT_OK(migrate(*state, (const char *[]){FIRST, NULL}, &err));
    const char *const broken[] = {FIRST, "DELETE FROM notes", "DROP TABLE missing", NULL};
    ASSERT_FAILS(migrate(*state, broken, &err), RUMOR_IO, "cannot upgrade to format 3");
    assert_int_equal(ask(*state, "PRAGMA user_version"), 1);
    assert_int_equal(ask(*state, "SELECT n FROM notes"), 7);
}

static void a_newer_file_is_refused(void **state)
{
    ASSERT_OK(migrate(*state, rumor_migrations, &err));
    ask(*state, "PRAGMA user_version = 999");
    assert_refused_untouched(*state, "newer Rumor: it has format 999");
}

static void another_programs_database_is_refused(void **state)
{
    ask(*state, "CREATE TABLE recipes (name)");
    assert_refused_untouched(*state, "another program's");
}

static void a_file_that_is_no_database_is_refused(void **state)
{
    static const char text[] = "name: fashion\nworkers: 4\n";
    ASSERT_OK(rumor_file_replace(*state, text, strlen(text), &err));
    assert_refused_untouched(*state, "not a SQLite database");
}

static void a_file_has_one_store_and_one_reader(void **state)
{
    rumor_store *first;
    rumor_store *second;
    ASSERT_OK(rumor_store_open(*state, &first, &err));
    ASSERT_FAILS(rumor_store_open(*state, &second, &err), RUMOR_PRECONDITION,
                 "in use by another coordinator");
    rumor_store_close(first);
    ASSERT_OK(rumor_store_open(*state, &second, &err));
    rumor_store_close(second);
    struct stat file;
    assert_int_equal(stat(*state, &file), 0);
    assert_int_equal(file.st_mode & 0077, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(an_upgrade_runs_only_the_missing_migrations),
        IN_FOLDER(a_failed_upgrade_leaves_the_old_format),
        IN_FOLDER(a_newer_file_is_refused),
        IN_FOLDER(another_programs_database_is_refused),
        IN_FOLDER(a_file_that_is_no_database_is_refused),
        IN_FOLDER(a_file_has_one_store_and_one_reader),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
