/* `rumor-worker`: one worker of a job with a declared model. */
#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/log.h"
#include "worker/runtime/doctor.h"
#include "worker/runtime/exporting.h"
#include "worker/runtime/trainer.h"

enum { EXIT_USAGE = 2, KEEP_GOING = -1 };

static const char usage[] =
    "Usage: rumor-worker --coordinator URL --job NAME [--rank N]\n"
    "\n"
    "Run one worker of a job that declares a model. SIGTERM or Ctrl-C makes it leave at the\n"
    "end of a step, and a second Ctrl-C ends it at once.\n"
    "\n"
    "  --coordinator URL  The coordinator ($RUMOR_COORDINATOR)\n"
    "  --pin PIN          Trust it by its key ($RUMOR_PIN)\n"
    "  --job NAME         The job ($RUMOR_JOB)\n"
    "  --rank N           The rank to take ($RUMOR_RANK, $RANK, $SLURM_PROCID, or\n"
    "                     $JOB_COMPLETION_INDEX with $LOCAL_RANK; else any that is free)\n"
    "  --device DEVICE    cpu, cuda or cuda:N (the job's `device`)\n"
    "  --advertise HOST   Where peers reach this worker ($RUMOR_ADVERTISE; else at any\n"
    "                     of this machine's addresses)\n"
    "  --doctor [--json]  Check this machine instead, as `rumor doctor` does\n"
    "  --count-gpus       Print how many GPUs it may use, as `rumor join` asks\n"
    "  --version          Print the version\n"
    "  -h, --help         Show this text\n"
    "\n"
    "A token is read from $RUMOR_TOKEN. Exit status: 0 the job succeeded, 1 it failed or this\n"
    "worker left before the end, 2 bad usage.\n";

static atomic_int stop_requested;
static _Atomic(rumor_worker *) open_worker;

static void request_stop(int signal_number)
{
    (void)signal_number;
    stop_requested = 1;
    rumor_worker *worker = open_worker;
    if (worker) {
        rumor_worker_request_stop(worker);
    }
}

/* For a signal that comes before the worker is open. */
static int should_stop(void *context)
{
    (void)context;
    return stop_requested;
}

static void log_event(void *context, const char *message)
{
    (void)context;
    rumor_log(RUMOR_LOG_INFO, "%s", message);
}

static bool read_rank(const char *text, int32_t *rank)
{
    char *end;
    errno = 0;
    long value = strtol(text, &end, 10);
    *rank = (int32_t)value;
    return errno == 0 && end != text && !*end && value >= 0 && value <= INT32_MAX;
}

static int examine_machine(bool as_json)
{
    bool is_stuck = false;
    json_t *findings = rumor_doctor_examine(&is_stuck);
    if (!findings) {
        fputs("rumor-worker: out of memory\n", stderr);
        return EXIT_FAILURE;
    }
    if (as_json) {
        json_dumpf(findings, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(3));
        putchar('\n');
    } else {
        rumor_doctor_write_text(findings, stdout);
    }
    bool is_well = json_array_size(json_object_get(findings, "problems")) == 0;
    json_decref(findings);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("rumor-worker: cannot write to standard output");
        is_well = false;
    }
    if (is_stuck) {
        _exit(EXIT_FAILURE);
    }
    return is_well ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* KEEP_GOING, or the exit status. */
static int read_flags(int argc, char **argv, rumor_worker_options *options)
{
    static const struct option flags[] = {
        {"coordinator", required_argument, NULL, 'c'},
        {"pin", required_argument, NULL, 'p'},
        {"job", required_argument, NULL, 'j'},
        {"rank", required_argument, NULL, 'r'},
        {"device", required_argument, NULL, 'd'},
        {"advertise", required_argument, NULL, 'a'},
        {"doctor", no_argument, NULL, 'D'},
        {"json", no_argument, NULL, 'J'},
        {"count-gpus", no_argument, NULL, 'G'},
        {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool doctor = false;
    bool as_json = false;
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'c':
            options->coordinator = optarg;
            break;
        case 'p':
            setenv("RUMOR_PIN", optarg, 1);
            break;
        case 'j':
            options->job = optarg;
            break;
        case 'd':
            options->device = optarg;
            break;
        case 'a':
            options->advertise = optarg;
            break;
        case 'r':
            if (!read_rank(optarg, &options->rank)) {
                fprintf(stderr, "rumor-worker: --rank: '%s' is no whole number from 0\n", optarg);
                return EXIT_USAGE;
            }
            break;
        case 'D':
            doctor = true;
            break;
        case 'J':
            as_json = true;
            break;
        case 'G':
            printf("%d\n", rumor_doctor_count_gpus());
            return EXIT_SUCCESS;
        case 'v':
            puts("rumor-worker " RUMOR_VERSION);
            return EXIT_SUCCESS;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        default:
            fputs("Try 'rumor-worker --help'.\n", stderr);
            return EXIT_USAGE;
        }
    }
    if (optind < argc) {
        fprintf(stderr, "rumor-worker: unexpected '%s'; try --help\n", argv[optind]);
        return EXIT_USAGE;
    }
    if (as_json && !doctor) {
        fputs("rumor-worker: --json goes with --doctor\n", stderr);
        return EXIT_USAGE;
    }
    return doctor ? examine_machine(as_json) : KEEP_GOING;
}

static rumor_status work(const rumor_worker_options *options, rumor_error *err)
{
    rumor_worker *worker;
    rumor_status status = rumor_worker_open(options, &worker, err);
    if (status != RUMOR_OK) {
        return status;
    }
    open_worker = worker;
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(worker, &info);
    rumor_log(RUMOR_LOG_INFO, "rank %u of %u trains on %s", info.rank, info.workers,
              rumor_worker_device(worker));

    rumor_trainer *trainer;
    status = rumor_trainer_create(worker, &trainer, err);
    if (status == RUMOR_OK) {
        status = rumor_trainer_run(trainer, err);
    }
    open_worker = NULL;
    rumor_worker_close(worker);
    rumor_trainer_destroy(trainer);
    return status;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--export") == 0) {
        return rumor_exporting_main(argc - 2, argv + 2);
    }
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    options.should_stop = should_stop;
    options.log = log_event;
    int exit_status = read_flags(argc, argv, &options);
    if (exit_status != KEEP_GOING) {
        return exit_status;
    }
    struct sigaction stop = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &stop, NULL);
    stop.sa_flags |= SA_RESETHAND;
    sigaction(SIGINT, &stop, NULL);
    /* A closed log must not end the training. */
    signal(SIGPIPE, SIG_IGN);

    rumor_error err;
    rumor_status status = work(&options, &err);
    if (status == RUMOR_OK || status == RUMOR_ENDED) {
        rumor_log(RUMOR_LOG_INFO, "%s", status == RUMOR_OK ? "the job has succeeded" : err.message);
        return EXIT_SUCCESS;
    }
    rumor_log(status == RUMOR_CANCELLED ? RUMOR_LOG_INFO : RUMOR_LOG_ERROR, "%s", err.message);
    return status == RUMOR_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}
