package support

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/postern-project/postern/cmd/internal/lastrun"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
)

const (
	// maxLog is how much of each log's end a bundle holds. It may have to leave a shop on a slow link.
	maxLog         = 1 << 20
	collectTimeout = 20 * time.Second
)

// Options say what goes into a bundle.
type Options struct {
	// Name is that of the archive's one folder.
	Name string
	Dir  datadir.Dir
	// Config is nil if it has a fault. ConfigFile is the file that the user named, if any.
	Config     *config.Config
	ConfigFile string
	// Parts are collected beside the configuration, the logs and the facts of the host.
	Parts []Part
}

// A Part is one file of a bundle. What Collect has written is kept even if it fails.
type Part struct {
	Name    string
	Collect func(context.Context, io.Writer) error
}

// Write writes a bundle as a tar.gz. A part that fails stops no other: the
// result has a line for each, as the archive's problems.txt does.
func Write(ctx context.Context, w io.Writer, o Options) (problems []string, err error) {
	start := lastrun.LastStart(o.Dir)
	settings, parts := start.Settings, slices.Concat(o.Parts, hostParts)
	if start.Role != "" {
		parts = append(parts, jsonPart("config-at-last-start.json", start))
	}
	if o.Config != nil {
		settings = slices.Concat(settings, o.Config.Settings())
		parts = append(parts, jsonPart("config.json", o.Config.Settings()))
	}
	parts = append(parts, logParts(o.Dir, start.Settings)...)

	// Side by side, so that a process that hangs costs one time-out.
	texts, faults := make([]bytes.Buffer, len(parts)), make([]error, len(parts))
	collecting, cancel := context.WithTimeout(ctx, collectTimeout)
	defer cancel()
	secrets := hostSecrets(collecting, o, settings)
	var all sync.WaitGroup
	for i, part := range parts {
		all.Go(func() { faults[i] = part.Collect(collecting, &texts[i]) })
	}
	all.Wait()

	zipped := gzip.NewWriter(w)
	archive := tar.NewWriter(zipped)
	add := func(name, text string) error {
		if text == "" || ctx.Err() != nil {
			return ctx.Err()
		}
		text = secrets.redact(text)
		if err := archive.WriteHeader(&tar.Header{Name: o.Name + "/" + name, Mode: 0o600, Size: int64(len(text)), ModTime: time.Now().Truncate(time.Second)}); err != nil {
			return err
		}
		_, err := io.WriteString(archive, text)
		return err
	}
	var report strings.Builder
	for i, part := range parts {
		if faults[i] != nil {
			problems = append(problems, secrets.redact(part.Name+": "+faults[i].Error()))
			fmt.Fprintln(&report, problems[len(problems)-1])
		}
		if err := add(part.Name, texts[i].String()); err != nil {
			return nil, err
		}
	}
	return problems, errors.Join(add("problems.txt", report.String()), archive.Close(), zipped.Close())
}

func jsonPart[T lastrun.Start | []config.Setting](name string, value T) Part {
	return Part{name, func(_ context.Context, w io.Writer) error {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	}}
}

var hostParts = []Part{
	programs("host.txt", "date -u", "uptime", "uname -a", "cat /etc/os-release /etc/resolv.conf /proc/meminfo", "df -hl"),
	programs("network.txt", "ip address", "ip route", "ip -6 route"),
	// It has what a process could not log itself: a panic, a refused configuration, a kill for lack of memory.
	programs("logs/journal.log", "journalctl --no-pager --output=short-iso --lines=2000 --unit=postern-server --unit=postern-agent"),
}

// programs collects the output of commands. One that the host lacks is no problem.
func programs(name string, commands ...string) Part {
	return Part{name, func(ctx context.Context, w io.Writer) error {
		for _, command := range commands {
			words := strings.Fields(command)
			cmd := exec.CommandContext(ctx, words[0], words[1:]...)
			cmd.WaitDelay = time.Second
			out, err := cmd.CombinedOutput()
			if err != nil {
				out = fmt.Appendln(out, err)
			}
			fmt.Fprintf(w, "$ %s\n%s\n", command, out)
		}
		return nil
	}}
}

// logParts has the programs' logs and the access log.
func logParts(dir datadir.Dir, settings []config.Setting) (parts []Part) {
	add := func(name, path string) {
		// A link might lead to a key, and a pipe would never end.
		if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() {
			parts = append(parts, Part{name, func(_ context.Context, w io.Writer) error { return copyEnd(w, path) }})
		}
	}
	for _, path := range glob(dir.Path("logs"), "*.log") {
		// Rotation puts the time in a log's name. An older log matters only while the present one is short.
		if rotated := rotatedLog.FindStringSubmatch(path); rotated != nil {
			if present, err := os.Stat(rotated[1] + ".log"); err == nil && present.Size() >= maxLog {
				continue
			}
		}
		add("logs/"+filepath.Base(path), path)
	}
	for _, s := range settings {
		if s.Key == "access-log" && len(s.Values) == 1 && filepath.IsAbs(s.Values[0]) {
			add("access.log", s.Values[0])
		}
	}
	return parts
}

var rotatedLog = regexp.MustCompile(`^(.*)-\d{4}-\d\d-\d\dT[\d.-]+\.log$`)

// copyEnd copies whole lines only, since half a secret would not be recognised.
func copyEnd(w io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	text, err := io.ReadAll(io.NewSectionReader(file, max(size-maxLog, 0), min(size, maxLog)))
	if size > maxLog {
		_, text, _ = bytes.Cut(text, []byte("\n"))
	}
	_, _ = w.Write(text[:bytes.LastIndexByte(text, '\n')+1])
	return err
}
