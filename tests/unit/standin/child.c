#include "tests/unit/standin/child.h"

#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/check.h"

void child_fail(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    _exit(1);
}

void in_child(void (*body)(const void *argument), const void *argument, const char *rule)
{
    FILE *log = tmpfile();
    assert_non_null(log);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        dup2(fileno(log), STDERR_FILENO);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(SIGSEGV, SIG_DFL);
        unsetenv("CUDA_VISIBLE_DEVICES");
        body(argument);
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    char said[2048] = "";
    assert_true(pread(fileno(log), said, sizeof said - 1, 0) >= 0);
    fclose(log);
    bool aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    if (rule ? !aborted || !strstr(said, rule) : status != 0 || said[0]) {
        FAIL("wanted \"%s\", got status %#x and: %s", rule ? rule : "", status, said);
    }
}

cudaStream_t new_stream(void)
{
    cudaStream_t stream;
    SUCCEEDS(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

float *new_zeros(size_t count)
{
    void *memory;
    SUCCEEDS(cudaMalloc(&memory, count * sizeof(float)));
    SUCCEEDS(cudaMemsetAsync(memory, 0, count * sizeof(float), NULL));
    return memory;
}

void fetch(float *to, const float *from, size_t count)
{
    SUCCEEDS(cudaMemcpyAsync(to, from, count * sizeof *to, cudaMemcpyDefault, NULL));
    SUCCEEDS(cudaStreamSynchronize(NULL));
}
