package plaintext

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestLine(t *testing.T) {
	for _, c := range []struct {
		text  string
		limit int
		want  string
	}{
		{"plain", 5, "plain"},
		{"a\r\nb\tc", 20, "a  b c"},
		{"\x1b[2J\u202e\xff", 20, "?[2J??"},
		{"abcdefgh", 7, "abcd..."},
		{"ééééé", 6, "é..."},
		{"abcdefgh", 2, ".."},
	} {
		if got := Line(c.text, c.limit); got != c.want {
			t.Errorf("Line(%q, %d) = %q, want %q", c.text, c.limit, got, c.want)
		}
	}
}

func FuzzLine(f *testing.F) {
	f.Add("a\x00é\n\u2028", uint8(6))
	f.Fuzz(func(t *testing.T, text string, limit uint8) {
		got := Line(text, int(limit))
		if len(got) > int(limit) || !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("Line(%q, %d) = %q", text, limit, got)
		}
	})
}
