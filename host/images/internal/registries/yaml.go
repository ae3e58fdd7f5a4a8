package registries

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/plaintext"
)

// A value is a part of the file, and the key that it stands under.
type value struct {
	file, key string
	line      int
	node      *yaml.Node // nil if the key is absent
}

func (v value) errorf(format string, args ...any) error {
	return fmt.Errorf("%s:%d: %w", v.file, v.line, fmt.Errorf(format, args...))
}

func (v value) empty() bool { return v.node == nil || v.node.ShortTag() == "!!null" }

func (v value) child(key string, line int, node *yaml.Node) value {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return value{v.file, key, line, node}
}

// entries lists a mapping in the file's order, and then what << brings in.
func (v value) entries(expected string) ([]value, error) {
	if v.empty() {
		return nil, nil
	}
	if v.node.Kind != yaml.MappingNode {
		return nil, v.errorf("expected %s; check the indentation, and that a blank follows each colon", expected)
	}
	var all, merged []value
	lines := map[string]int{}
	for pair := range slices.Chunk(v.node.Content, 2) {
		e := v.child(pair[0].Value, pair[0].Line, pair[1])
		switch {
		case pair[0].Kind != yaml.ScalarNode:
			return nil, e.errorf("a key must be a plain name; is this an unfilled template?")
		case lines[e.key] > 0:
			return nil, e.errorf("this key is already set on line %d; keep one of the two", lines[e.key])
		case pair[0].ShortTag() == "!!merge":
			for _, source := range e.items() {
				more, err := source.entries(expected)
				if err != nil {
					return nil, err
				}
				merged = append(merged, more...)
			}
		default:
			all, lines[e.key] = append(all, e), e.line
		}
	}
	for _, e := range merged {
		if lines[e.key] == 0 {
			all, lines[e.key] = append(all, e), e.line
		}
	}
	return all, nil
}

// fields reads a mapping of fixed keys. An unknown one is not repeated: with a blank missing, it holds the password.
func (v value) fields(known ...string) (map[string]value, error) {
	list := strings.Join(known, ", ")
	entries, err := v.entries("the keys " + list)
	fields := map[string]value{}
	for _, e := range entries {
		if !slices.Contains(known, e.key) {
			if near, alike := config.Nearest(e.key, known); alike {
				return nil, e.errorf("unknown key; did you mean %s?", near)
			}
			return nil, e.errorf("unknown key; here stand %s, so check the indentation", list)
		}
		fields[e.key] = e
	}
	return fields, err
}

// items takes a lone value for a list of one.
func (v value) items() (items []value) {
	if v.empty() {
		return nil
	}
	if v.node.Kind != yaml.SequenceNode {
		return []value{v}
	}
	for _, node := range v.node.Content {
		items = append(items, v.child(v.key, node.Line, node))
	}
	return items
}

// text is a value as it was written, so a password of digits keeps its zeros.
func (v value) text() (string, error) {
	switch {
	case v.empty():
		return "", nil
	case v.node.Kind != yaml.ScalarNode, !strings.HasPrefix(v.node.ShortTag(), "!!"):
		return "", v.errorf("%s takes one piece of text; put quotes around it", plaintext.Line(v.key, 100))
	}
	return v.node.Value, nil
}

func (v value) boolean() (bool, error) {
	text, err := v.text()
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off", "":
		return false, err
	}
	return false, v.errorf("%s is true or false", v.key)
}
