package textfile

import (
	"bytes"
	"fmt"

	"go.yaml.in/yaml/v3"
)

// What YAML may hold once its aliases are written out.
const (
	maxValues = 500_000
	maxText   = 16 << 20
)

// maxMarks bounds the work of parsing, which comes before any value can be counted. Each mark starts at most two.
const maxMarks = 600_000

func checkMarks(name string, text []byte) error {
	marks := 0
	for _, mark := range []byte("\n,:-?[{") {
		marks += bytes.Count(text, []byte{mark})
	}
	if marks > maxMarks {
		return fmt.Errorf("%s:1: too much YAML: more than %d lines, commas, colons, dashes and brackets; shorten it", name, maxMarks)
	}
	return nil
}

// size is what a node costs those who read it.
type size struct{ values, text int64 }

func (s *size) add(more size) { s.values, s.text = s.values+more.values, s.text+more.text }

// counter adds up one file, without writing out an alias.
type counter struct {
	name    string
	total   *size
	anchors map[*yaml.Node]size // those that are complete
}

func (c counter) count(node *yaml.Node) error {
	before := *c.total
	switch node.Kind {
	case yaml.AliasNode:
		target, complete := c.anchors[node.Alias]
		if !complete {
			return fmt.Errorf("%s:%d: this alias stands inside the value that it names; remove it", c.name, node.Line)
		}
		c.total.add(target)
	case yaml.MappingNode:
		c.total.add(size{values: 1 + keyComparisons(node)})
	default:
		c.total.add(size{1, int64(len(node.Value))})
	}
	if c.total.values > maxValues || c.total.text > maxText {
		return fmt.Errorf("%s:%d: too much YAML: with aliases written out, the limit is %d values, %d MiB of text, and about 9,000 keys in one mapping; shorten it",
			c.name, node.Line, maxValues, maxText>>20)
	}
	for _, child := range node.Content {
		if err := c.count(child); err != nil {
			return err
		}
	}
	if node.Anchor != "" {
		c.anchors[node] = size{c.total.values - before.values, c.total.text - before.text}
	}
	return nil
}

// keyComparisons prices, in values, how the YAML library decodes a mapping: it
// compares each key with every other, and words an error for each equal pair.
func keyComparisons(mapping *yaml.Node) int64 {
	distinct := map[string]bool{}
	for i := 0; i < len(mapping.Content); i += 2 {
		distinct[mapping.Content[i].Value] = true
	}
	keys := int64(len(mapping.Content) / 2)
	repeats := keys - int64(len(distinct))
	return keys*keys/180 + 4*repeats*repeats
}
