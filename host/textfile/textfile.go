// Package textfile reads text that people saved with whatever editor they had.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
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
// It reads UTF-8, UTF-16 and UTF-32, with line ends of LF, CRLF or CR.
func Decode(raw []byte) ([]byte, error) {
	text := raw
	if wide := wideEncoding(raw); wide != nil {
		var err error
		if text, err = wide.NewDecoder().Bytes(raw); err != nil || bytes.ContainsRune(text, utf8.RuneError) {
			return nil, errors.New("damaged UTF-16 or UTF-32 text; save it as UTF-8")
		}
	}
	text = bytes.TrimLeft(text, "\ufeff")
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	// Old Windows tools end a file with Ctrl-Z.
	text = bytes.TrimRight(text, "\x1a")
	number := 0
	for line := range bytes.Lines(text) {
		number++
		if bytes.IndexByte(line, 0) >= 0 {
			return nil, fmt.Errorf("line %d holds a NUL byte, so this is not a text file", number)
		}
		if !utf8.Valid(line) {
			return nil, fmt.Errorf("line %d is not valid UTF-8; save the file with the UTF-8 encoding", number)
		}
	}
	return text, nil
}

// wideEncoding recognises UTF-16 and UTF-32 by the byte order mark, or else by
// the zero bytes of a first character that is ASCII.
func wideEncoding(raw []byte) encoding.Encoding {
	starts := func(mark string) bool { return bytes.HasPrefix(raw, []byte(mark)) }
	switch {
	case starts("\xff\xfe\x00\x00"):
		return utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)
	case starts("\x00\x00\xfe\xff"):
		return utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)
	case starts("\xff\xfe"), len(raw) >= 4 && raw[0] != 0 && raw[1] == 0 && raw[3] == 0:
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case starts("\xfe\xff"), len(raw) >= 4 && raw[0] == 0 && raw[1] != 0 && raw[2] == 0:
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	return nil
}
