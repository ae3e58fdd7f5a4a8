// Package cli is what the command lines of postern and postern-agent share.
package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/plaintext"
)

// Run runs the command that the process's arguments name, and returns the exit status.
func Run(root *cobra.Command) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// The first signal asks for a clean stop; a second ends the process at once.
	context.AfterFunc(ctx, stop)
	root.SetArgs(WithDoubleDashes(root, os.Args[1:]))
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	for line := range strings.Lines(strings.TrimSpace("Error: " + err.Error())) {
		fmt.Fprintln(os.Stderr, plaintext.Line(strings.TrimRight(line, "\n"), 4096))
	}
	return 1
}
