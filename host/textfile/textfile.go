// Package textfile reads text that people saved with whatever editor they had.
package textfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the file as Decode does. It refuses one of more than limit
// bytes. Every error names the path.
func Read(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	raw, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err != nil {
		return nil, err
	}
	if int64(len(raw)) > limit {
		return nil, fmt.Errorf("%s: larger than the limit of %d bytes; is it the right file?", path, limit)
	}
	text, err := Decode(raw)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return text, nil
}

// Decode returns UTF-8 with no byte order mark and with \n ending each line.
// It reads UTF-8, and UTF-16 that has its mark, with line ends of LF, CRLF or CR.
func Decode(raw []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), raw)
	if err != nil {
		return nil, err
	}
	text = lineEnd.ReplaceAll(text, []byte("\n"))
	// The decoder turns what it cannot read into U+FFFD.
	if at := bytes.IndexAny(text, "\x00\x1a\ufffd"); at >= 0 {
		char, _ := utf8.DecodeRune(text[at:])
		return nil, fmt.Errorf("line %d %s; save the file as plain UTF-8", 1+bytes.Count(text[:at], []byte("\n")), notText[char])
	}
	return text, nil
}

var (
	lineEnd = regexp.MustCompile(`\r\n?`)
	notText = map[rune]string{
		0:              "holds a NUL byte, so this is not a text file, or it is UTF-32, or UTF-16 without a byte order mark",
		0x1a:           "holds a Ctrl-Z character",
		utf8.RuneError: "is not valid UTF-8, or is damaged UTF-16",
	}
)
