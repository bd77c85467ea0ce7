#include "coordinator/cli/flags.h"

#include <assert.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/suggest.h"
#include "coordinator/cli/commands.h"
#include "coordinator/plan/plan.h"
#include "proto/json.h"

enum { MOST_FLAGS = 40, OPERAND = 1, FIRST_FLAG = 256, HELP_COLUMN = 28 };

typedef struct {
    const rumor_usage *usage;
    struct option options[MOST_FLAGS + 2];
    char letters[2 * MOST_FLAGS + 4];
    bool given[MOST_FLAGS];
    bool operand_given;
    bool help;
} parser;

static void print_flag(const rumor_flag *flag)
{
    int width = flag->letter ? printf("  -%c, ", flag->letter) : printf("      ");
    width += printf("--%s %s", flag->name, flag->value ? flag->value : "");
    printf("%*s%s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "", flag->help);
}

static void print_help(const rumor_usage *usage, const char *name)
{
    printf("Usage: rumor %s %s\n\n%s\n\n", name, usage->synopsis, usage->about);
    for (size_t i = 0; i < usage->flag_count; i++) {
        print_flag(&usage->flags[i]);
    }
    print_flag(&(rumor_flag){.name = "help", .help = "Show this text", .letter = 'h'});
}

static void describe_to_getopt(parser *p)
{
    const rumor_usage *usage = p->usage;
    assert(usage->flag_count <= MOST_FLAGS);
    /* Operands come back in order, and mistakes are ours to report. */
    char *letters = stpcpy(p->letters, "-:h");
    for (size_t i = 0; i < usage->flag_count; i++) {
        const rumor_flag *flag = &usage->flags[i];
        p->options[i] = (struct option){flag->name, flag->on ? no_argument : required_argument,
                                        NULL, flag->letter ? flag->letter : FIRST_FLAG + (int)i};
        if (flag->letter) {
            *letters++ = flag->letter;
            letters = stpcpy(letters, flag->on ? "" : ":");
        }
    }
    p->options[usage->flag_count] = (struct option){"help", no_argument, NULL, 'h'};
}

rumor_status rumor_flags_count(const char *what, const char *text, uint32_t *out, rumor_error *err)
{
    char *end = NULL;
    unsigned long long value = strtoull(text, &end, 10);
    if (*text < '0' || *text > '9' || *end || value > UINT32_MAX) {
        return rumor_fail(err, RUMOR_INVALID, "%s: '%s' is not a whole number from 0 to %u", what,
                          text, UINT32_MAX);
    }
    *out = (uint32_t)value;
    return RUMOR_OK;
}

static rumor_status take_flag(parser *p, int key, rumor_error *err)
{
    size_t index = 0;
    while (p->options[index].val != key) {
        index++;
    }
    const rumor_flag *flag = &p->usage->flags[index];
    p->given[index] = true;
    if (flag->on) {
        *flag->on = true;
    } else if (flag->text) {
        *flag->text = optarg;
    } else {
        char what[64];
        snprintf(what, sizeof what, "--%s", flag->name);
        return rumor_flags_count(what, optarg, flag->count, err);
    }
    return RUMOR_OK;
}

static rumor_status take_operand(parser *p, const char *word, rumor_error *err)
{
    if (!p->usage->operand || p->operand_given) {
        return rumor_fail(err, RUMOR_INVALID, "unexpected argument '%s'%s", word,
                          p->usage->command ? "; put -- before a command to run" : "");
    }
    p->operand_given = true;
    *p->usage->operand = word;
    return RUMOR_OK;
}

static rumor_status refuse_flag(const parser *p, const char *word, rumor_error *err)
{
    if (strncmp(word, "--", 2) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "unknown flag '%s'", word);
    }
    char name[64];
    size_t index;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word + 2, "="), word + 2);
    RUMOR_TRY(rumor_choose("", "flag", name, p->options, p->usage->flag_count + 1,
                           sizeof *p->options, &index, err));
    return rumor_fail(err, RUMOR_INVALID, "--%s takes no value", name);
}

static rumor_status read_words(parser *p, int argc, char **argv, rumor_error *err)
{
    optind = 0;
    while (!p->help) {
        const char *word = argv[optind > 0 ? optind : 1];
        int key = getopt_long(argc, argv, p->letters, p->options, NULL);
        switch (key) {
        case -1:
            return RUMOR_OK;
        case '?':
            return refuse_flag(p, word, err);
        case ':':
            return rumor_fail(err, RUMOR_INVALID, "%s needs a value", word);
        case 'h':
            p->help = true;
            break;
        default:
            RUMOR_TRY(key == OPERAND ? take_operand(p, optarg, err) : take_flag(p, key, err));
        }
    }
    return RUMOR_OK;
}

/* `rest` is what follows "--". */
static rumor_status finish(parser *p, char **rest, rumor_error *err)
{
    const rumor_usage *usage = p->usage;
    if (usage->command) {
        *usage->command = *rest ? rest : NULL;
    } else {
        for (; *rest; rest++) {
            RUMOR_TRY(take_operand(p, *rest, err));
        }
        if (usage->operand && !usage->operand_is_optional && !p->operand_given) {
            return rumor_fail(err, RUMOR_INVALID, "%s is missing", usage->operand_name);
        }
    }
    for (size_t i = 0; i < usage->flag_count; i++) {
        if (usage->flags[i].required && !p->given[i]) {
            return rumor_fail(err, RUMOR_INVALID, "--%s is missing", usage->flags[i].name);
        }
    }
    return RUMOR_OK;
}

bool rumor_flags_parse(const rumor_usage *usage, int argc, char **argv, int *exit_status)
{
    parser p = {.usage = usage};
    rumor_error err = {0};
    describe_to_getopt(&p);
    rumor_status status = read_words(&p, argc, argv, &err);
    if (status == RUMOR_OK && !p.help) {
        status = finish(&p, argv + optind, &err);
    }
    if (status == RUMOR_OK && !p.help) {
        return true;
    }
    if (p.help) {
        print_help(usage, argv[0]);
    }
    *exit_status = rumor_cli_exit(status, &err);
    if (status != RUMOR_OK) {
        fprintf(stderr, "See 'rumor %s --help'.\n", argv[0]);
    }
    return false;
}

int rumor_cli_exit(rumor_status status, const rumor_error *err)
{
    if (status != RUMOR_OK) {
        rumor_error shown = *err;
        rumor_log_scrub(shown.message);
        fflush(stdout);
        fprintf(stderr, "rumor: %s\n", shown.message);
        bool refused = status == RUMOR_INVALID || status == RUMOR_EXISTS;
        return refused ? RUMOR_EXIT_USAGE : RUMOR_EXIT_FAILED;
    }
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "rumor: cannot write to standard output: %s\n", strerror(errno));
        return RUMOR_EXIT_FAILED;
    }
    return RUMOR_EXIT_OK;
}

int rumor_cli_main(const rumor_usage *usage, int argc, char **argv, rumor_cli_work *work,
                   void *request)
{
    int exit_status;
    if (!rumor_flags_parse(usage, argc, argv, &exit_status)) {
        return exit_status;
    }
    rumor_arena arena = {0};
    rumor_error err;
    rumor_status status = work(&arena, request, &err);
    rumor_arena_free(&arena);
    return rumor_cli_exit(status, &err);
}

rumor_status rumor_cli_print_json(const void *message, rumor_error *err)
{
    bool is_plan = ((const ProtobufCMessage *)message)->descriptor == &rumor__v1__plan__descriptor;
    bool done = is_plan ? rumor_plan_write_json(message, true, stdout)
                        : rumor_json_stream(message, true, stdout);
    /* A failure to write is told at the exit. */
    if (!done && !ferror(stdout)) {
        return rumor_fail_memory(err, "the JSON output");
    }
    putchar('\n');
    return RUMOR_OK;
}
