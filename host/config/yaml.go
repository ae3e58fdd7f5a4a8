package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	maxSettingsSize  = 64 << 10
	maxSettingsDepth = 32
)

// entry is one key of a YAML mapping.
type entry struct {
	name  string
	value *yaml.Node
	at    origin
}

func lineOf(file string, node *yaml.Node) origin {
	return origin{Layer: layerFile, Name: file, Line: node.Line}
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

// entries lists a mapping's keys, with those that << brings in. A repeated key
// is an error, and so, in the words of expected, is a node that is no mapping.
func entries(file string, node *yaml.Node, expected string) ([]entry, error) {
	var all []entry
	seen, visited := map[string]bool{}, map[*yaml.Node]bool{}
	for pending := []*yaml.Node{node}; len(pending) > 0; pending = pending[1:] {
		mapping := resolve(pending[0])
		if isNull(mapping) || visited[mapping] {
			continue
		}
		if mapping.Kind != yaml.MappingNode {
			return nil, lineOf(file, pending[0]).errorf("%s", expected)
		}
		visited[mapping] = true
		lines := map[string]int{}
		for pair := range slices.Chunk(mapping.Content, 2) {
			name, e := resolve(pair[0]), entry{value: resolve(pair[1]), at: lineOf(file, pair[0])}
			e.name = name.Value
			switch {
			case name.Kind != yaml.ScalarNode:
				return nil, e.at.errorf("a key must be a plain name; is this an unfilled template?")
			case name.ShortTag() == "!!merge" && e.value.Kind == yaml.SequenceNode:
				pending = append(pending, e.value.Content...)
			case name.ShortTag() == "!!merge":
				pending = append(pending, e.value)
			case lines[e.name] > 0:
				return nil, e.at.errorf("%s is already set on line %d; keep one of the two", quote(e.name), lines[e.name])
			case !seen[e.name]:
				all = append(all, e)
			}
			lines[e.name], seen[e.name] = e.at.Line, true
		}
	}
	return all, nil
}

// ToJSON writes a module's settings as JSON with sorted keys. A number that
// JSON cannot spell the same way, such as 0644, stays a string.
func ToJSON(file string, node *yaml.Node) (json.RawMessage, error) {
	return appendJSON(nil, file, node, 0)
}

var jsonNumber = regexp.MustCompile(`^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$`)

func appendJSON(out []byte, file string, node *yaml.Node, depth int) (_ []byte, err error) {
	if depth > maxSettingsDepth {
		return nil, fmt.Errorf("settings: nested more than %d deep", maxSettingsDepth)
	}
	switch node = resolve(node); node.Kind {
	case yaml.MappingNode:
		out, err = appendObject(out, file, node, depth)
	case yaml.SequenceNode:
		out = append(out, '[')
		for i, item := range node.Content {
			if i > 0 {
				out = append(out, ',')
			}
			if out, err = appendJSON(out, file, item, depth+1); err != nil {
				return nil, err
			}
		}
		out = append(out, ']')
	default:
		out = appendScalar(out, node)
	}
	if len(out) > maxSettingsSize {
		return nil, errors.New("settings: larger than the limit of 64 KiB")
	}
	return out, err
}

func appendObject(out []byte, file string, node *yaml.Node, depth int) ([]byte, error) {
	fields, err := entries(file, node, "<< takes key: value pairs")
	if err != nil {
		return nil, err
	}
	slices.SortFunc(fields, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	out = append(out, '{')
	for i, field := range fields {
		if i > 0 {
			out = append(out, ',')
		}
		if out, err = appendJSON(append(appendString(out, field.name), ':'), file, field.value, depth+1); err != nil {
			return nil, err
		}
	}
	return append(out, '}'), nil
}

func appendScalar(out []byte, node *yaml.Node) []byte {
	switch tag, lower := node.ShortTag(), strings.ToLower(node.Value); {
	case tag == "!!null":
		return append(out, "null"...)
	case tag == "!!bool" && (lower == "true" || lower == "false"):
		return append(out, lower...)
	case (tag == "!!int" || tag == "!!float") && jsonNumber.MatchString(node.Value):
		return append(out, node.Value...)
	}
	return appendString(out, node.Value)
}

func appendString(out []byte, text string) []byte {
	quoted, _ := json.Marshal(text) // a string always encodes
	return append(out, quoted...)
}
