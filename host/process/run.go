package process

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// Output runs a program to its end and returns its standard output. An error
// holds the line that most likely says why it failed. stdin may be nil.
func Output(ctx context.Context, stdin io.Reader, program string, args ...string) (string, error) {
	var stdout strings.Builder
	stderr := &output{file: io.Discard}
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = environment(nil)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, &stdout, stderr
	cmd.WaitDelay = time.Second
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%s: %w: %s", filepath.Base(program), err, likelyCause(stderr.take()))
	}
	return stdout.String(), nil
}
