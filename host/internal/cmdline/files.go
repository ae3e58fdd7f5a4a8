package cmdline

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/postern-project/postern/host/atomicfile"
	"github.com/postern-project/postern/host/textfile"
)

const maxFileSize = 1 << 20

// ReadConfig decodes the YAML or JSON file that a flag names.
func ReadConfig[T any](path string) (config T, err error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return config, err
	}
	documents, err := textfile.ParseYAML(path, text)
	if err != nil || len(documents) == 0 {
		return config, err
	}
	if err := documents[0].Decode(&config); err != nil {
		return config, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// IncludeCA makes a flag that names a file of certificate authorities trust the one in caFile too.
// Both go to bundleFile, even if the user's file has ours, which may be rotated. A flag that the user has emptied stays empty.
func (f Flags) IncludeCA(name, caFile, bundleFile string) error {
	if f.Value(name) == "" || f.Value(name) == caFile {
		return nil
	}
	theirs, err := textfile.Read(f.Value(name), maxFileSize)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	ours, err := os.ReadFile(caFile)
	if err != nil {
		return err
	}
	f.Set(name, bundleFile)
	return atomicfile.Write(bundleFile, slices.Concat(ours, []byte("\n"), theirs), 0o600)
}

// CompleteConfig serves programs that ignore their other flags once they have --config. If the user's file leaves
// out fields of defaults, which is JSON by dotted path, the program gets a copy at copyFile that has them.
func (f Flags) CompleteConfig(defaults map[string]json.RawMessage, copyFile string) error {
	if f.Value("config") == "" {
		return nil
	}
	config, err := ReadConfig[map[string]any](f.Value("config"))
	if err != nil {
		return fmt.Errorf("config: %w", err)
	}
	if config == nil {
		return fmt.Errorf("config: %s is empty", f.Value("config"))
	}
	complete := true
	for field, text := range defaults {
		path := strings.Split(field, ".")
		if have, _, _ := unstructured.NestedFieldNoCopy(config, path...); have != nil && have != "" {
			continue
		}
		var value any
		if err = json.Unmarshal(text, &value); err == nil {
			err = unstructured.SetNestedField(config, value, path...)
		}
		if err != nil {
			return fmt.Errorf("config: %s: %w", f.Value("config"), err)
		}
		complete = false
	}
	if complete {
		return nil
	}
	text, err := json.MarshalIndent(config, "", "  ")
	if err != nil {
		return fmt.Errorf("config: %s: %w", f.Value("config"), err)
	}
	f.Set("config", copyFile)
	return atomicfile.Write(copyFile, text, 0o600)
}

// Quote returns text as a JSON string, for CompleteConfig.
func Quote(text string) json.RawMessage {
	quoted, _ := json.Marshal(text) // a string cannot fail
	return quoted
}
