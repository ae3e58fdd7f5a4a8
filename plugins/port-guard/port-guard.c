// port-guard denies connections to the ports of remote shells, databases and
// container engines. It follows docs/abi.md, and needs no SDK and no C library.

#include <stddef.h>
#include <stdint.h>

#define EXPORT(name) __attribute__((export_name(name)))

enum { HEADER = 6, PAGE = 65536 };
enum { REQUEST_PORT = 4 };
enum { DECISION_ACTION = 1, DECISION_REASON = 2, ACTION_DENY = 2 };
enum { SETTINGS_JSON = 1, SETTINGS_REFUSAL = 1 };
enum { LOG_DEBUG = 0 };

__attribute__((import_module("postern"), import_name("log")))
void postern_log(uint32_t level, const uint8_t *text, uint32_t length);

// The linker puts this after all static data. The input buffer starts there.
extern uint8_t __heap_base[];

typedef struct {
    const uint8_t *at, *end;
} span;

static const uint16_t default_ports[] = {22, 23, 2375, 2376, 2379, 2380, 3389};
static uint8_t closed[65536 / 8];
static uint8_t answer[128];
static uint32_t answer_length;

static uint32_t read_integer(const uint8_t *at, size_t size) {
    uint32_t value = 0;
    while (size-- > 0) value = value << 8 | at[size];
    return value;
}

// find returns the value of a record in the input, or an empty span.
static span find(uint32_t tag, uint32_t length) {
    const uint8_t *at = __heap_base, *end = at + length;
    while (end - at >= HEADER) {
        const uint8_t *value = at + HEADER;
        uint32_t size = read_integer(at + 2, 4);
        if (size > (size_t)(end - value)) __builtin_trap();
        if (read_integer(at, 2) == tag) return (span){value, value + size};
        at = value + size;
    }
    return (span){end, end};
}

static void put_integer(uint32_t value, size_t size) {
    for (; size > 0; size--, value >>= 8) answer[answer_length++] = (uint8_t)value;
}

static void put_text(const char *text) {
    while (*text) put_integer((uint8_t)*text++, 1);
}

static void put_decimal(uint32_t value) {
    if (value >= 10) put_decimal(value / 10);
    put_integer('0' + value % 10, 1);
}

// begin_record returns the mark that end_record needs to fill in the length.
static uint32_t begin_record(uint32_t tag) {
    put_integer(tag, 2);
    put_integer(0, 4);
    return answer_length;
}

static void end_record(uint32_t mark) { answer[mark - 4] = (uint8_t)(answer_length - mark); }

static uint64_t send_answer(void) {
    uint64_t packed = (uint64_t)(uintptr_t)answer << 32 | answer_length;
    answer_length = 0;
    return packed;
}

static void close_port(uint32_t port) { closed[port / 8] |= (uint8_t)(1 << port % 8); }

// skip consumes text if the span starts with it.
static int skip(span *s, const char *text) {
    const uint8_t *at = s->at;
    for (; *text; text++, at++)
        if (at == s->end || *at != (uint8_t)*text) return 0;
    s->at = at;
    return 1;
}

// read_settings takes {} or {"ports":[N,...]}. The host sends no white space.
static int read_settings(span json) {
    if (skip(&json, "{}")) {
        for (size_t i = 0; i < sizeof default_ports / sizeof *default_ports; i++) close_port(default_ports[i]);
        static const uint8_t note[] = "closing the default ports";
        postern_log(LOG_DEBUG, note, sizeof note - 1);
        return 1;
    }
    if (!skip(&json, "{\"ports\":[")) return 0;
    do {
        uint32_t port = 0;
        while (json.at < json.end && *json.at >= '0' && *json.at <= '9' && port <= 65535) port = port * 10 + (*json.at++ - '0');
        if (port == 0 || port > 65535) return 0;
        close_port(port);
    } while (skip(&json, ","));
    return skip(&json, "]}");
}

EXPORT("postern_abi_v1") void abi_version(void) {}

EXPORT("postern_buffer") uint8_t *buffer(uint32_t size) {
    size_t need = ((uintptr_t)__heap_base + size + PAGE - 1) / PAGE, have = __builtin_wasm_memory_size(0);
    if (need > have && __builtin_wasm_memory_grow(0, need - have) == SIZE_MAX) return NULL;
    return __heap_base;
}

EXPORT("postern_configure") uint64_t configure(uint32_t length) {
    if (read_settings(find(SETTINGS_JSON, length))) return 0;
    uint32_t mark = begin_record(SETTINGS_REFUSAL);
    put_text("the only setting is ports, a list of numbers from 1 to 65535 such as [22, 2379]");
    end_record(mark);
    return send_answer();
}

EXPORT("postern_decide") uint64_t decide(uint32_t length) {
    span value = find(REQUEST_PORT, length);
    uint16_t port = (uint16_t)read_integer(value.at, (size_t)(value.end - value.at));
    if (!(closed[port / 8] >> port % 8 & 1)) return 0;

    uint32_t mark = begin_record(DECISION_ACTION);
    put_integer(ACTION_DENY, 1);
    end_record(mark);
    mark = begin_record(DECISION_REASON);
    put_text("port ");
    put_decimal(port);
    put_text(" is closed to the control plane");
    end_record(mark);
    return send_answer();
}
