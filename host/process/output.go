package process

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/postern-project/postern/host/plaintext"
)

const (
	tailLines   = 10
	maxLineSize = 2048
)

// output copies a child's output to its log file, and remembers the last lines.
type output struct {
	file io.Writer

	mu      sync.Mutex
	partial []byte
	tail    []string
}

// Write never fails: a full disk must not break the child's pipe.
func (o *output) Write(p []byte) (int, error) {
	_, _ = o.file.Write(p)
	o.mu.Lock()
	defer o.mu.Unlock()
	for line := range bytes.Lines(p) {
		o.partial = append(o.partial, line[:min(len(line), maxLineSize-len(o.partial))]...)
		if line[len(line)-1] == '\n' {
			o.endLine()
		}
	}
	return len(p), nil
}

func (o *output) endLine() {
	if line := strings.TrimSpace(string(o.partial)); line != "" {
		o.tail = append(o.tail[max(0, len(o.tail)-tailLines+1):], line)
	}
	o.partial = o.partial[:0]
}

// take returns the last lines, made printable, and forgets them.
func (o *output) take() []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.endLine()
	lines := o.tail
	o.tail = nil
	for i, line := range lines {
		lines[i] = plaintext.Line(line, maxLineSize)
	}
	return lines
}

// likelyCause picks the line that most likely says why a program ended.
func likelyCause(lines []string) string {
	for _, line := range slices.Backward(lines) {
		lower := strings.ToLower(line)
		if strings.Contains(lower, "error") || strings.Contains(lower, "failed") || strings.HasPrefix(lower, "panic") {
			return line
		}
	}
	if len(lines) == 0 {
		return "it printed nothing"
	}
	return lines[len(lines)-1]
}
