/* A cmocka fixture: *state is the path of a database in a folder of its own. */
#ifndef RUMOR_TESTS_UNIT_DB_FOLDER_H
#define RUMOR_TESTS_UNIT_DB_FOLDER_H

int make_folder(void **state);
int remove_folder(void **state);

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_folder, remove_folder)

#endif
