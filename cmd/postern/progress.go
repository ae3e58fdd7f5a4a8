//go:build linux

package main

import (
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"

	"github.com/postern-project/postern/host/etcdfile"
)

// A progressBar rewrites one line of a terminal, and writes nothing anywhere else.
type progressBar struct {
	terminal io.Writer // nil if there is none
	drawn    bool
}

func newProgressBar(w io.Writer) *progressBar {
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		return &progressBar{terminal: w}
	}
	return &progressBar{}
}

func (b *progressBar) show(p etcdfile.Progress) {
	if b.terminal == nil || p.Total <= 0 {
		return
	}
	b.drawn = true
	fmt.Fprintf(b.terminal, "\r\x1b[K%s %s of %s (%d%%)", p.Step, humanize.IBytes(uint64(p.Done)), humanize.IBytes(uint64(p.Total)), 100*p.Done/p.Total)
	if p.Done == p.Total {
		b.clear()
	}
}

func (b *progressBar) clear() {
	if b.drawn {
		b.drawn = false
		fmt.Fprint(b.terminal, "\r\x1b[K")
	}
}
