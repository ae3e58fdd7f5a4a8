package sdk

// Level is the importance of a log line.
type Level uint32

// The levels. The server shows LevelDebug only when it runs with debug set.
const (
	LevelDebug Level = iota
	LevelInfo
	LevelWarn
	LevelError
)

// Log writes one line to the server's log, under the module's name. The host
// cuts long lines, and drops lines that come too fast. Outside WASM the line
// goes to standard error.
func Log(level Level, message string) { writeLog(level, message) }
