#include "coordinator/cli/invitation.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_@%+=:,./-"

static void put_word(FILE *line, const char *before, const char *word)
{
    bool is_plain = *word && *word != '=' && !word[strspn(word, PLAIN_CHARACTERS)];
    fprintf(line, "%s%s", before, is_plain ? "" : "'");
    for (; *word; word++) {
        if (*word == '\'') {
            fputs("'\\'", line);
        }
        fputc(*word, line);
    }
    fputs(is_plain ? "" : "'", line);
}

/* The token is in the environment, since any user can read a process's arguments. */
static void put_line(FILE *line, const Rumor__V1__Contact *contact, const Rumor__V1__Job *job,
                     char *const *command)
{
    put_word(line, "RUMOR_COORDINATOR=", contact->url);
    put_word(line, " RUMOR_JOB=", job->name);
    if (*contact->pin) {
        put_word(line, " RUMOR_PIN=", contact->pin);
    }
    fputs(contact->plain_http ? " RUMOR_PLAIN_HTTP=1" : "", line);
    put_word(line, " RUMOR_TOKEN=", job->token);
    put_word(line, " rumor join ", job->name);
    const Rumor__V1__LaunchSpec *launch = job->spec->launch;
    bool has_own =
        job->spec->model || (launch && launch->kubernetes && launch->kubernetes->n_command > 0);
    fputs(command ? " --" : has_own ? "" : " -- YOUR-COMMAND", line);
    for (; command && *command; command++) {
        put_word(line, " ", *command);
    }
}

rumor_status rumor_invitation_make(rumor_remote *remote, const Rumor__V1__Job *job,
                                   char *const *command, const char **line, rumor_error *err)
{
    Rumor__V1__Contact *contact = NULL;
    RUMOR_TRY(rumor_remote_contact(remote, &contact, err));
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (stream) {
        put_line(stream, contact, job, command);
    }
    *line = stream && fclose(stream) == 0 ? rumor_arena_strdup(&remote->arena, text) : NULL;
    free(text);
    if (contact->is_guess && !*contact->pin &&
        (strstr(contact->url, "//127.") || strstr(contact->url, "//[::1]"))) {
        fputs("Only this machine reaches the coordinator. For others, start `rumor serve` with "
              "--listen 0.0.0.0:7460.\n",
              stderr);
    } else if (contact->is_guess) {
        fprintf(stderr,
                "If your machines do not reach the coordinator as %s, change that address in the "
                "line, or start `rumor serve` with --advertise.\n",
                contact->url);
    }
    return *line ? RUMOR_OK : rumor_fail_memory(err, "the line to paste");
}
