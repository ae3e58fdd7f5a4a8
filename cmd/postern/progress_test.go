//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/postern-project/postern/host/etcdfile"
)

func TestProgressShowsOnATerminalAlone(t *testing.T) {
	var terminal, file strings.Builder
	for _, bar := range []*progressBar{{terminal: &terminal}, newProgressBar(&file)} {
		bar.show(etcdfile.Progress{Step: "saving", Done: 1 << 20, Total: 4 << 20})
		bar.clear()
	}
	if want := "\r\x1b[Ksaving 1.0 MiB of 4.0 MiB (25%)\r\x1b[K"; terminal.String() != want || file.Len() > 0 {
		t.Fatalf("the terminal got %q, and the file %q", &terminal, &file)
	}
}
