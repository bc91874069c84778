/* Finds plugins, loads them and checks their tables. */
#include "core/config/plugin.h"

#include "core/config/signals.h"
#include "core/mem/memory.h"
#include "utils/log.h"
#include "utils/text.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PLUGIN_MAX_COUNT  64
#define PLUGIN_NAME_BYTES 32

static char plugin_home[PATH_MAX] = ".";

static pthread_mutex_t   plugin_lock = PTHREAD_MUTEX_INITIALIZER; /* Held while loading. */
static bool              plugin_loaded;
static tutti_component_t plugins[PLUGIN_MAX_COUNT];
static char              plugin_names[PLUGIN_MAX_COUNT][PLUGIN_NAME_BYTES];
static size_t            plugin_count, plugin_tl_count;

/* At load time, since the loader's path may be relative to a directory that the program leaves. */
__attribute__((constructor)) static void plugin_find_home(void)
{
    Dl_info self;
    char    path[PATH_MAX];

    if (dladdr(plugin_home, &self) && realpath(self.dli_fname, path))
        snprintf(plugin_home, sizeof(plugin_home), "%.*s", (int)(strrchr(path, '/') - path), path);
}

const char *tutti_library_directory(void)
{
    return plugin_home;
}

const char *tutti_kind_name(tutti_kind_t kind)
{
    return kind == TUTTI_KIND_TL ? "tl" : "mc";
}

const tutti_component_t *tutti_components(size_t *count)
{
    *count = plugin_count;
    return plugins;
}

const tutti_component_t *tutti_component_find(tutti_kind_t kind, const char *name)
{
    for (size_t i = 0; i < plugin_count; i++)
        if (plugins[i].kind == kind && tutti_text_same(plugins[i].name, name))
            return &plugins[i];
    return NULL;
}

static void plugin_set_aside(tutti_component_t *plugin)
{
    const char *reason = strdup(tutti_last_reason());

    plugin->reason = reason ? reason : "no memory";
    tutti_log(TUTTI_LOG_INFO, "%s/%s is not usable: %s", tutti_kind_name(plugin->kind),
              plugin->name, plugin->reason);
}

/* dlopen answers a file that was cut short with SIGBUS, and waits for ever on a pipe. */
static ucc_status_t plugin_check_file(const char *path)
{
    ElfW(Ehdr) elf;
    struct stat file;

    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return tutti_unusable("cannot open %s: %m", path);
    const bool is_elf = fstat(fd, &file) == 0 && read(fd, &elf, sizeof(elf)) == sizeof(elf) &&
                        memcmp(elf.e_ident, ELFMAG, SELFMAG) == 0;
    close(fd);
    if (!is_elf)
        return tutti_unusable("%s is not a shared library", path);
    if (elf.e_shoff + (uint64_t)elf.e_shnum * elf.e_shentsize > (uint64_t)file.st_size)
        return tutti_unusable("%s is cut short, or is for another kind of machine", path);
    return UCC_OK;
}

static ucc_status_t plugin_check_settings(const tutti_plugin_head_t *head)
{
    static const size_t field_bytes[] = {
        [TUTTI_SETTING_BOOL] = sizeof(bool),     [TUTTI_SETTING_UINT] = sizeof(unsigned),
        [TUTTI_SETTING_BYTES] = sizeof(size_t),  [TUTTI_SETTING_SECONDS] = sizeof(double),
        [TUTTI_SETTING_STRING] = sizeof(char *), [TUTTI_SETTING_CHOICE] = sizeof(int)};

    for (const tutti_setting_t *setting = head->settings; setting && setting->name; setting++) {
        if (setting->kind > TUTTI_SETTING_CHOICE || !setting->preset ||
            (setting->kind == TUTTI_SETTING_CHOICE && !setting->choices))
            return tutti_unusable("its setting %s lacks a kind, a preset or choices",
                                  setting->name);
        if (setting->offset + field_bytes[setting->kind] > head->settings_bytes)
            return tutti_unusable("its setting %s lies past settings_bytes", setting->name);
    }
    return UCC_OK;
}

static ucc_status_t plugin_take_table(tutti_component_t *plugin, const tutti_plugin_head_t *head)
{
    const size_t ours = plugin->kind == TUTTI_KIND_TL ? sizeof(tutti_tl_t) : sizeof(tutti_mc_t);

    if (head->version != TUTTI_PLUGIN_VERSION)
        return tutti_unusable("it is built for plugin interface %u, and this library has %u",
                              head->version, TUTTI_PLUGIN_VERSION);
    if (head->size < sizeof(*head) || head->size % sizeof(void *))
        return tutti_unusable("its table claims %u bytes, which no table has", head->size);
    if (!head->name || strcmp(head->name, plugin->name) != 0)
        return tutti_unusable("its table is named '%s', unlike its file",
                              head->name ? head->name : "");
    memcpy(&plugin->tl, head, head->size < ours ? head->size : ours);

    if (plugin->kind == TUTTI_KIND_TL) {
        if (plugin->tl.send && head->size <= offsetof(tutti_tl_t, links_check))
            return tutti_unusable("it matches its messages itself, which the core now does");
        if (!plugin->tl.send != !plugin->tl.fetch)
            return tutti_unusable("its table has only one of send and fetch");
        if (plugin->tl.coll_types && !plugin->tl.coll_post)
            return tutti_unusable("its table names collectives but has no coll_post");
        if (plugin_tl_count == TUTTI_MAX_TLS)
            return tutti_unusable("%d TLs are loaded already, which is the limit", TUTTI_MAX_TLS);
    }
    return plugin_check_settings(head);
}

static ucc_status_t plugin_load(tutti_component_t *plugin, const char *path)
{
    const ucc_status_t status = plugin_check_file(path);
    if (status != UCC_OK)
        return status;

    tutti_signals_t signals;
    tutti_signals_save(&signals);
    /* Never closed, even if we skip it: the libraries that it brought may have left hooks. */
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return tutti_unusable("%s", dlerror());
    const tutti_plugin_head_t *head = dlsym(handle, "tutti_plugin");
    if (!head)
        return tutti_unusable("%s has no symbol tutti_plugin", path);
    tutti_signals_restore(&signals, head);
    return plugin_take_table(plugin, head);
}

/* `file` is libucc_KIND_NAME.so. The first of each name counts. */
static void plugin_add(const char *directory, const char *file)
{
    const char        *kind_at = file + strlen("libucc_"), *name_at = kind_at + strlen("tl_");
    const size_t       length = strlen(name_at) - strlen(".so");
    const tutti_kind_t kind   = *kind_at == 't' ? TUTTI_KIND_TL : TUTTI_KIND_MC;
    char               path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", directory, file);
    if (plugin_count == PLUGIN_MAX_COUNT || length >= PLUGIN_NAME_BYTES) {
        tutti_log(TUTTI_LOG_WARN, "%s is skipped: the limits are %d plugins and names of %d bytes",
                  path, PLUGIN_MAX_COUNT, PLUGIN_NAME_BYTES - 1);
        return;
    }
    char *name = plugin_names[plugin_count];
    snprintf(name, PLUGIN_NAME_BYTES, "%.*s", (int)length, name_at);
    if (tutti_component_find(kind, name))
        return;

    tutti_component_t *plugin = &plugins[plugin_count++];
    plugin->kind              = kind;
    plugin->name              = name;
    if (plugin_load(plugin, path) == UCC_OK) {
        plugin_tl_count += kind == TUTTI_KIND_TL;
        tutti_log(TUTTI_LOG_DEBUG, "loaded %s", path);
    } else {
        memset(&plugin->tl, 0, sizeof(plugin->tl));
        plugin_set_aside(plugin);
    }
}

static int plugin_is_named_so(const struct dirent *entry)
{
    return fnmatch("libucc_@(tl|mc)_?*.so", entry->d_name, FNM_EXTMATCH) == 0;
}

static void plugin_scan(const char *directory)
{
    struct dirent **entries;

    const int count = scandir(directory, &entries, plugin_is_named_so, versionsort);
    if (count < 0) {
        tutti_log(TUTTI_LOG_WARN, "cannot look for plugins in %s: %m", directory);
        return;
    }
    for (int i = 0; i < count; i++) {
        plugin_add(directory, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
}

static int plugin_compare(const void *left, const void *right)
{
    const tutti_component_t *a = left, *b = right;

    return a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(a->name, b->name);
}

ucc_status_t tutti_components_load(const char *path)
{
    _Static_assert(sizeof(tutti_tl_t) >= sizeof(tutti_mc_t), "`tl` stands for the whole union");
    char *list = strdup(path), own[PATH_MAX + sizeof("/ucc")];

    if (!list)
        return tutti_fail(UCC_ERR_NO_MEMORY, "no memory for UCC_COMPONENT_PATH");
    pthread_mutex_lock(&plugin_lock);
    if (!plugin_loaded) {
        for (char *rest = list, *directory; (directory = tutti_text_next(&rest, ":"));)
            plugin_scan(directory);
        snprintf(own, sizeof(own), "%s/ucc", plugin_home);
        plugin_scan(own);
        qsort(plugins, plugin_count, sizeof(*plugins), plugin_compare);
        plugin_loaded = true;
    }
    pthread_mutex_unlock(&plugin_lock);
    free(list);
    return UCC_OK;
}

void tutti_component_open(const tutti_component_t *mc, const void *settings)
{
    tutti_unusable("it failed to open and gave no cause");
    if (!mc->mc.open || mc->mc.open(settings) == UCC_OK)
        tutti_memory_register(&mc->mc);
    else
        plugin_set_aside(&plugins[mc - plugins]);
}
