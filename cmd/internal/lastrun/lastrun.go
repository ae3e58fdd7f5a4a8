// Package lastrun keeps the settings and the log of a server or an agent on disk, for commands that run without it.
package lastrun

import (
	"encoding/json"
	"io"
	"os"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/version"
)

// A Start describes the latest start of a server or an agent. Its flags are known from nowhere else.
type Start struct {
	Time     time.Time        `json:"time"`
	Version  string           `json:"version"`
	Role     config.Role      `json:"role"`
	Settings []config.Setting `json:"settings"`
}

func startFile(dir datadir.Dir) string { return dir.Path("logs", "last-start.json") }

// LastStart returns what Record stored, or the zero Start.
func LastStart(dir datadir.Dir) (start Start) {
	text, _ := os.ReadFile(startFile(dir))
	_ = json.Unmarshal(text, &start)
	return start
}

// Record stores the Start, and returns a writer to logs/postern.log. So a support bundle
// has both from a process that is down, hangs or still waits for a server.
// Neither can fail: a full disk must not stop a restore.
func Record(cfg *config.Config, dir datadir.Dir) io.Writer {
	text, _ := json.MarshalIndent(Start{time.Now(), version.String(), cfg.Role, cfg.Settings()}, "", "  ")
	_ = os.MkdirAll(dir.Path("logs"), 0o700)
	_ = atomicfile.Write(startFile(dir), text, 0o600)
	return logFile{&lumberjack.Logger{Filename: dir.Path("logs", "postern.log"), MaxSize: 5, MaxBackups: 1}}
}

type logFile struct{ file io.Writer }

func (l logFile) Write(p []byte) (int, error) {
	_, _ = l.file.Write(p)
	return len(p), nil
}
