package manifests

import (
	"encoding/json"
	"fmt"

	"go.yaml.in/yaml/v3"

	"github.com/postern-project/postern/host/textfile"
)

// oldBooleans are those of YAML 1.1, which kubectl reads.
var oldBooleans = map[string]string{
	"y": "true", "Y": "true", "yes": "true", "Yes": "true", "YES": "true", "on": "true", "On": "true", "ON": "true",
	"n": "false", "N": "false", "no": "false", "No": "false", "NO": "false", "off": "false", "Off": "false", "OFF": "false",
}

func yamlDocuments(name string, text []byte) ([]document, error) {
	roots, err := textfile.ParseYAML(name, text)
	if err != nil {
		return nil, err
	}
	documents := make([]document, len(roots))
	for i, root := range roots {
		if err := likeKubectl(name, root); err != nil {
			return nil, err
		}
		var value any
		if err = root.Decode(&value); err == nil {
			documents[i].json, err = json.Marshal(value)
		}
		if documents[i].line = root.Line; err != nil {
			return nil, fmt.Errorf("%s:%d: this document has what JSON cannot hold, such as .inf, a wrong !!tag, or a << without a mapping", name, root.Line)
		}
	}
	return documents, nil
}

// likeKubectl has the node's values decode as they do for kubectl, and its keys as text.
func likeKubectl(name string, node *yaml.Node) error {
	switch value, isBoolean := oldBooleans[node.Value]; {
	case node.Kind == yaml.MappingNode:
		return mappingLikeKubectl(name, node)
	case node.Kind == yaml.ScalarNode && node.Style == 0 && isBoolean:
		node.Tag, node.Value = "!!bool", value
	case node.Kind == yaml.ScalarNode && node.Tag == "!!timestamp":
		node.Tag = "!!str"
	}
	for _, child := range node.Content {
		if err := likeKubectl(name, child); err != nil {
			return err
		}
	}
	return nil
}

func mappingLikeKubectl(name string, mapping *yaml.Node) error {
	values, kept := map[string]*yaml.Node{}, mapping.Content[:0]
	for i := 0; i < len(mapping.Content); i += 2 {
		key, value := mapping.Content[i], mapping.Content[i+1]
		if key.Kind != yaml.ScalarNode {
			return fmt.Errorf("%s:%d: a key is not plain text; if this is a template with {{ }}, render it first", name, key.Line)
		}
		if key.Tag != "!!merge" {
			key.Tag = "!!str"
		}
		if err := likeKubectl(name, value); err != nil {
			return err
		}
		// Rendered charts often repeat a label. Only two different values leave a doubt.
		if first := values[key.Value]; first == nil {
			values[key.Value], kept = value, append(kept, key, value)
		} else if first.Kind != yaml.ScalarNode || value.Kind != yaml.ScalarNode || first.Value != value.Value || first.Tag != value.Tag {
			return fmt.Errorf("%s:%d: the key %q is also on line %d; remove one, or put --- between two objects", name, key.Line, key.Value, first.Line)
		}
	}
	mapping.Content = kept
	return nil
}
