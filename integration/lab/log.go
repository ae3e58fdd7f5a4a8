//go:build linux

package lab

import (
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
)

// A Log is a process's standard output and error from some point on. It grows as the process prints.
type Log struct {
	path   string
	offset int64
	done   <-chan struct{} // closed once the process has ended
}

// Path is the file that holds the whole log.
func (l Log) Path() string { return l.path }

// FromNow returns the log without what it holds so far.
func (l Log) FromNow() Log {
	l.offset += int64(len(l.String()))
	return l
}

// String returns the text so far.
func (l Log) String() string {
	file, err := os.Open(l.path)
	if err != nil {
		panic(err) // an empty answer would pass every check that a line is absent
	}
	defer file.Close()
	text, err := io.ReadAll(io.NewSectionReader(file, l.offset, math.MaxInt64-l.offset))
	if err != nil {
		panic(err)
	}
	return string(text)
}

// Lines returns the lines so far that contain all of the parts.
func (l Log) Lines(parts ...string) []string {
	var found []string
	for line := range strings.Lines(l.String()) {
		if containsAll(line, parts) {
			found = append(found, strings.TrimSuffix(line, "\n"))
		}
	}
	return found
}

// Wait returns the first line that contains all of the parts. It fails at once if the process ends without one.
func (l Log) Wait(t T, parts ...string) (line string) {
	t.Helper()
	Eventually(t, fmt.Sprintf("a line with %q", parts), func() error {
		t.Helper()
		ended := closed(l.done)
		if lines := l.Lines(parts...); len(lines) > 0 {
			line = lines[0]
			return nil
		}
		if ended {
			t.Fatalf("the process ended without a line with %q:\n%s", parts, lastLines(l.String(), 12))
		}
		return fmt.Errorf("none in %s", l.path)
	})
	return line
}

func containsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}
