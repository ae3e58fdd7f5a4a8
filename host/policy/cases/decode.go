package cases

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

var typeError = regexp.MustCompile(`^line (\d+): (?:cannot unmarshal .* into (\S+)|(.*))$`)

// decode is yaml's Decode, but refuses unknown keys and speaks of the file, not of Go.
func decode[T any](path string, at *yaml.Node) (T, error) {
	var value T
	// This comes first because it refuses aliases that loop or explode.
	err := at.Decode(&value)
	if err == nil {
		return value, checkKeys(path, at, reflect.TypeFor[T]())
	}
	if mismatch, ok := errors.AsType[*yaml.TypeError](err); ok {
		if parts := typeError.FindStringSubmatch(mismatch.Errors[0]); parts != nil {
			return value, fmt.Errorf("%s:%s: %s%s", path, parts[1], expected(parts[2]), parts[3])
		}
	}
	return value, fmt.Errorf("%s:%d: %w", path, at.Line, err)
}

// port reads the same with quotes and without, and never as octal.
type port uint16

func (p *port) UnmarshalYAML(at *yaml.Node) error {
	number, err := strconv.ParseUint(at.Value, 10, 16)
	if err != nil {
		return &yaml.TypeError{Errors: []string{fmt.Sprintf("line %d: expected a port from 1 to 65535", at.Line)}}
	}
	*p = port(number)
	return nil
}

func expected(goType string) string {
	switch goType {
	case "":
		return ""
	case "bool":
		return "expected true or false"
	case "string":
		return "expected a single value"
	case "int32", "uint32":
		return "expected a whole number"
	case "time.Duration":
		return "expected a period, such as 1m"
	case "[]string":
		return "expected a list, such as [web]"
	case "[]yaml.Node":
		return "expected a list, with a dash before each case"
	case "cases.document":
		return "expected the key cases, with the list below it"
	case "cases.expect":
		return "expected key: value pairs, such as {action: deny}"
	}
	return "expected key: value pairs"
}

func checkKeys(path string, at *yaml.Node, t reflect.Type) error {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct || t == reflect.TypeFor[yaml.Node]() {
		return nil
	}
	// Decoding into a map resolves aliases and merge keys.
	var values map[string]yaml.Node
	if err := at.Decode(&values); err != nil {
		return fmt.Errorf("%s:%d: %w", path, at.Line, err)
	}
	var known []string
	for field := range t.Fields() {
		key := field.Tag.Get("yaml")
		known = append(known, key)
		if value, given := values[key]; given {
			if err := checkKeys(path, &value, field.Type); err != nil {
				return err
			}
		}
	}
	for key, value := range values {
		if !slices.Contains(known, key) {
			return fmt.Errorf("%s:%d: unknown key %q; the keys here are %s", path, keyLine(at, key, value.Line), key, strings.Join(known, ", "))
		}
	}
	return nil
}

func keyLine(mapping *yaml.Node, key string, otherwise int) int {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if pair[0].Value == key {
			return pair[0].Line
		}
	}
	return otherwise
}
