package textfile

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

func TestEveryEncodingAndLineEndReadsAlike(t *testing.T) {
	const clean = "name: café 🚪\nport: 22\n"
	for _, codec := range []encoding.Encoding{
		unicode.UTF8, unicode.UTF8BOM,
		unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		for _, end := range []string{"\n", "\r\n", "\r"} {
			raw, err := codec.NewEncoder().String(strings.ReplaceAll(clean, "\n", end))
			if err != nil {
				t.Fatal(err)
			}
			if got, err := Decode([]byte(raw)); err != nil || string(got) != clean {
				t.Errorf("%v with %q: got %q, %v", codec, end, got, err)
			}
		}
	}
}

func TestWhatIsNoTextIsRefusedWithItsCause(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	for raw, want := range map[string]string{
		"a\ncaf\xe9\n":                  "line 2 is not valid UTF-8",
		"\x7fELF\x02\x01\x00":           "not a text file",
		"\xff\xfea\x00\x00\xd8":         "damaged UTF-16",
		"\xff\xfe\x00\x00a\x00\x00\x00": "UTF-32",
		"a\x00:\x00":                    "UTF-16 without a byte order mark",
		"a: b\r\n\x1a":                  "line 2 holds a Ctrl-Z",
		"\xef\xbb\xbfcaf\xe9":           "line 1 is not valid UTF-8",
		strings.Repeat("a", 33):         "limit of 32 bytes",
	} {
		if err := os.WriteFile(path, []byte(raw), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Read(path, 32); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%q: got %v, want the path and %q", raw, err, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte("\xff\xfea\x00:\x00 \x00*\x00b\x00\r\x00"))
	f.Add([]byte("\xef\xbb\xbfa:\r\n\t- b\x1a"))
	f.Fuzz(func(t *testing.T, raw []byte) {
		text, err := Decode(raw)
		if err != nil {
			return
		}
		if !utf8.Valid(text) || bytes.ContainsAny(text, "\r\x00") {
			t.Fatalf("decoded to %q", text)
		}
		if _, err := ParseYAML("f", text); err != nil && !strings.HasPrefix(err.Error(), "f:") {
			t.Fatalf("the error names no file: %v", err)
		}
	})
}
