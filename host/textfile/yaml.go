package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

var (
	yamlError = regexp.MustCompile(`^yaml: (?:line (\d+): )?(.*)`)
	// The parser takes these for part of a key, or complains of something else.
	oddBlank  = regexp.MustCompile(`^[ -]*([\w"'+./-]+:)?[\x{a0}\x{2007}\x{202f}\x{3000}]`)
	tabIndent = regexp.MustCompile(`^ *\t`)
	fence     = regexp.MustCompile("^ *```")
)

// ParseYAML returns the root of each document in decoded text that is not
// empty. Its errors start with name:line, and quote none of the text.
//
// It refuses aliases that loop or that expand beyond its limits, so a caller may walk or decode the result freely.
func ParseYAML(name string, text []byte) ([]*yaml.Node, error) {
	return new(YAMLParser).Parse(name, text)
}

// A YAMLParser holds several files to the limits that [ParseYAML] sets for one.
type YAMLParser struct{ total size }

// Parse is [ParseYAML].
func (p *YAMLParser) Parse(name string, text []byte) ([]*yaml.Node, error) {
	if err := checkMarks(name, text); err != nil {
		return nil, err
	}
	counter := counter{name, &p.total, map[*yaml.Node]size{}}
	p.total.text += int64(len(text)) // comments take time too
	if line := firstMatch(text, oddBlank); line > 0 {
		return nil, fmt.Errorf("%s:%d: holds a no-break space, as text copied from a web page often does; use plain blanks", name, line)
	}
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, explainYAML(name, text, err)
		}
		if err := counter.count(&document); err != nil {
			return nil, err
		}
		if len(document.Content) > 0 && document.Content[0].ShortTag() != "!!null" {
			documents = append(documents, document.Content[0])
		}
	}
}

func explainYAML(name string, text []byte, err error) error {
	if line := firstMatch(text, tabIndent); line > 0 {
		return fmt.Errorf("%s:%d: indented with a tab, which YAML forbids; use blanks", name, line)
	}
	if line := firstMatch(text, fence); line > 0 {
		return fmt.Errorf("%s:%d: a Markdown code fence was copied with the text; delete the lines of backquotes", name, line)
	}
	line, cause := 1, err.Error()
	if parts := yamlError.FindStringSubmatch(cause); parts != nil {
		cause = parts[2]
		if n, err := strconv.Atoi(parts[1]); err == nil {
			line = n
		}
	}
	// This message alone repeats the text, which may be a token.
	if anchor, ok := strings.CutPrefix(cause, "unknown anchor '"); ok {
		anchor, _, _ = strings.Cut(anchor, "'")
		line = max(1, firstMatch(text, regexp.MustCompile(regexp.QuoteMeta("*"+anchor))))
		return fmt.Errorf("%s:%d: put quotes around a value that starts with *", name, line)
	}
	return fmt.Errorf("%s:%d: not valid YAML (%s); check the indentation and quotes at or after this line", name, line, cause)
}

// firstMatch returns the number of the first line that matches, or 0.
func firstMatch(text []byte, pattern *regexp.Regexp) int {
	number := 0
	for line := range bytes.Lines(text) {
		if number++; pattern.Match(line) {
			return number
		}
	}
	return 0
}
