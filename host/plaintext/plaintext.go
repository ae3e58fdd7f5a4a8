// Package plaintext makes outside text safe to put in a status line, a log or a terminal.
package plaintext

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

const ellipsis = "..."

// Line returns s as one printable line of at most limit bytes. White space
// becomes a blank; controls, direction marks and invalid bytes become '?'.
func Line(s string, limit int) string {
	if len(s) <= limit && isPlainASCII(s) {
		return s
	}
	cut := len(s) > limit*utf8.UTFMax
	if cut {
		s = s[:limit*utf8.UTFMax]
	}
	s = strings.Map(printable, s)
	if !cut && len(s) <= limit {
		return s
	}
	if limit < len(ellipsis) {
		return ellipsis[:limit]
	}
	end := min(limit-len(ellipsis), len(s))
	for end > 0 && end < len(s) && !utf8.RuneStart(s[end]) {
		end--
	}
	return s[:end] + ellipsis
}

func isPlainASCII(s string) bool {
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return false
		}
	}
	return true
}

func printable(r rune) rune {
	switch {
	case unicode.IsSpace(r):
		return ' '
	case r == utf8.RuneError || !unicode.IsPrint(r):
		return '?'
	}
	return r
}
