#include "coordinator/cli/job_file.h"

#include <errno.h>
#include <iconv.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/files.h"
#include "common/formats/array.h"
#include "common/macros.h"
#include "common/utf8.h"
#include "coordinator/cli/yaml.h"
#include "proto/json.h"

enum { LARGEST_FILE_BYTES = 16 << 20 };

/* A copy in UTF-8 that ends in a NUL. Windows saves UTF-16 with a byte order mark. */
static rumor_status decode(rumor_arena *scratch, const char **text, size_t *size, rumor_error *err)
{
    size_t room = 2 * *size;
    char *copy = rumor_arena_alloc(scratch, room + 1, 1);
    if (!copy) {
        return rumor_fail_memory(err, "the job's text");
    }
    char *end = copy;
    if (*size >= 2 && (memcmp(*text, "\xFF\xFE", 2) == 0 || memcmp(*text, "\xFE\xFF", 2) == 0)) {
        iconv_t converter = iconv_open("UTF-8", "UTF-16");
        bool opened = (intptr_t)converter != -1;
        bool done = opened && iconv(converter, (char **)text, size, &end, &room) != (size_t)-1;
        if (opened) {
            iconv_close(converter);
        }
        if (!done) {
            return rumor_fail(err, RUMOR_INVALID, "cannot read it as UTF-16; save it as UTF-8");
        }
    } else {
        end = mempcpy(copy, *text, *size);
    }
    *text = copy + rumor_utf8_mark_size(copy, (size_t)(end - copy));
    *size = (size_t)(end - *text);
    return RUMOR_OK;
}

/* YAML may open with a brace too, but then hardly with a quoted key. */
static bool looks_like_json(const char *text)
{
    static const char blanks[] = " \t\r\n";
    text += strspn(text, blanks);
    return *text == '{' && text[1 + strspn(text + 1, blanks)] == '"';
}

/* What pasting from a web page or a chat leaves behind is hard to see in an editor. */
static void mention_pasted_marks(const char *text, rumor_error *err)
{
    static const struct {
        const char *bytes;
        const char *name;
    } marks[] = {
        {"```", "a Markdown fence"},
        {"\xC2\xA0", "a non-breaking space"},
        {"\xE2\x80\x8B", "a zero-width space"},
        {"\xE2\x80\x9C", "curly quotes"},
    };
    for (size_t i = 0; err && i < RUMOR_COUNT(marks); i++) {
        const char *found = strstr(text, marks[i].bytes);
        if (found) {
            rumor_error_set(err, err->code, "%s (line %zu has %s)", err->message,
                            rumor_line_at(text, (size_t)(found - text)), marks[i].name);
            return;
        }
    }
}

static rumor_status parse(rumor_arena *arena, const char *text, size_t size, bool named_json,
                          Rumor__V1__JobSpec **out, rumor_error *err)
{
    const ProtobufCMessageDescriptor *type = &rumor__v1__job_spec__descriptor;
    rumor_arena scratch = {0};
    json_t *json = NULL;
    rumor_status status = decode(&scratch, &text, &size, err);
    if (status != RUMOR_OK) {
        rumor_arena_free(&scratch);
        return status;
    }
    if (size > 0 && (named_json || looks_like_json(text))) {
        status = rumor_json_parse(arena, type, text, size, (void *)out, err);
    } else {
        status = rumor_yaml_to_json(type, text, size, &json, err);
        status = status == RUMOR_OK ? rumor_json_read(arena, type, json, (void *)out, err) : status;
    }
    if (status == RUMOR_INVALID) {
        mention_pasted_marks(text, err);
    }
    json_decref(json);
    rumor_arena_free(&scratch);
    return status;
}

rumor_status rumor_job_text_parse(rumor_arena *arena, const char *text, size_t size,
                                  Rumor__V1__JobSpec **out, rumor_error *err)
{
    return parse(arena, text, size, false, out, err);
}

/* ".." stays, since it may follow a link. */
static void drop_idle_parts(char *path)
{
    char *end = path;
    for (const char *next = path; *next;) {
        size_t length = strcspn(next, "/");
        if (length > 1 || (length == 1 && *next != '.')) {
            *end++ = '/';
            end = (char *)memmove(end, next, length) + length;
        }
        next += length + (next[length] == '/');
    }
    end[end == path] = '\0';
}

rumor_status rumor_path_resolve(rumor_arena *arena, const char *folder, const char *path,
                                char **out, rumor_error *err)
{
    char current[PATH_MAX];
    const char *home = getenv("HOME");
    if (*path == '/') {
        folder = "";
    } else if (strncmp(path, "~/", 2) == 0 && home && *home == '/') {
        folder = home;
        path += 2;
    } else if (!folder) {
        folder = getcwd(current, sizeof current);
    }
    if (!folder) {
        return rumor_fail(err, RUMOR_IO, "cannot find the current folder: %s", strerror(errno));
    }
    *out = rumor_arena_printf(arena, "%s/%s", folder, path);
    if (!*out) {
        return rumor_fail_memory(err, "a path");
    }
    drop_idle_parts(*out);
    bool is_utf8 = rumor_utf8_is_valid(*out, strlen(*out));
    return is_utf8 ? RUMOR_OK : rumor_fail(err, RUMOR_INVALID, "the path %s is not UTF-8", *out);
}

size_t rumor_job_inputs(Rumor__V1__JobSpec *spec, rumor_job_input inputs[RUMOR_MAX_JOB_INPUTS])
{
    size_t count = 0;
    if (spec->model && *spec->model->init) {
        inputs[count++] = (rumor_job_input){"model.init", &spec->model->init};
    }
    if (spec->data && spec->data->train) {
        inputs[count++] = (rumor_job_input){"data.train.x", &spec->data->train->x};
        inputs[count++] = (rumor_job_input){"data.train.y", &spec->data->train->y};
    }
    if (spec->data && spec->data->test) {
        inputs[count++] = (rumor_job_input){"data.test.x", &spec->data->test->x};
        inputs[count++] = (rumor_job_input){"data.test.y", &spec->data->test->y};
    }
    return count;
}

static rumor_status resolve_paths(rumor_arena *arena, const char *folder, Rumor__V1__JobSpec *spec,
                                  rumor_error *err)
{
    rumor_job_input paths[RUMOR_MAX_JOB_INPUTS + 1];
    size_t count = rumor_job_inputs(spec, paths);
    paths[count++] = (rumor_job_input){"output", &spec->output};
    for (size_t i = 0; i < count; i++) {
        char **path = paths[i].path;
        RUMOR_TRY(**path ? rumor_path_resolve(arena, folder, *path, path, err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

static bool is_regular_file(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISREG(about.st_mode);
}

static rumor_status read_features(Rumor__V1__DataSpec *data, rumor_error *err)
{
    if (!data || !data->train || data->features != 0 || !is_regular_file(data->train->x)) {
        return RUMOR_OK;
    }
    rumor_array header;
    if (rumor_array_peek(data->train->x, &header, err) != RUMOR_OK) {
        return rumor_fail_within(err, RUMOR_INVALID, "data.train.x");
    }
    data->features = header.features;
    return RUMOR_OK;
}

/* NULL for standard input and pipes, whose paths go by the current folder. */
static const char *folder_of(const char *path, char folder[static PATH_MAX])
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    bool has_folder = is_regular_file(path) && strcmp(path, "/dev/stdin") != 0;
    return has_folder ? realpath(dirname(copy), folder) : NULL;
}

rumor_status rumor_job_file_load(rumor_arena *arena, const char *path, Rumor__V1__JobSpec **out,
                                 rumor_error *err)
{
    path = strcmp(path, "-") == 0 ? "/dev/stdin" : path;
    char *text = NULL;
    size_t size = 0;
    rumor_error problem;
    if (rumor_file_read(path, LARGEST_FILE_BYTES, &text, &size, &problem) != RUMOR_OK) {
        return rumor_fail(err, RUMOR_INVALID, "%s", problem.message);
    }
    const char *extension = strrchr(path, '.');
    bool named_json = extension && strcmp(extension, ".json") == 0;
    rumor_status status = parse(arena, text, size, named_json, out, err);
    free(text);
    char folder[PATH_MAX];
    if (status == RUMOR_OK) {
        status = resolve_paths(arena, folder_of(path, folder), *out, err);
    }
    if (status == RUMOR_OK) {
        status = read_features((*out)->data, err);
    }
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail_within(err, status, "%s", path);
}
