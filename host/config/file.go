package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/postern-project/postern/host/textfile"
)

const (
	maxFileSize = 1 << 20
	maxDropIns  = 256
	maxFileKeys = 1024
)

// findFiles lists the main file, if it exists, and then its drop-ins in name order.
func findFiles(main string, named bool) ([]string, error) {
	if main == "" {
		return nil, nil
	}
	main = expandHome(main)
	dir := main + ".d"
	listed, err := os.ReadDir(dir)
	var dropIns []string
	for _, entry := range listed {
		name, extension := entry.Name(), strings.ToLower(filepath.Ext(entry.Name()))
		// Editors and ConfigMap volumes leave dot files about.
		if (extension == ".yaml" || extension == ".yml") && !entry.IsDir() && name[0] != '.' {
			dropIns = append(dropIns, filepath.Join(dir, name))
		}
	}
	info, statErr := os.Stat(main)
	switch {
	case statErr == nil && info.IsDir():
		return nil, fmt.Errorf("config file %s is a directory; give --config the YAML file itself", main)
	case statErr != nil && !errors.Is(statErr, fs.ErrNotExist):
		return nil, unreadable(statErr)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, unreadable(err)
	case len(dropIns) > maxDropIns:
		return nil, fmt.Errorf("%s holds more than %d drop-ins; merge some", dir, maxDropIns)
	case statErr == nil:
		return append([]string{main}, dropIns...), nil
	case named && len(dropIns) == 0:
		return nil, fmt.Errorf("config file %s does not exist; correct the path, or leave --config out", main)
	}
	return dropIns, nil
}

func unreadable(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("cannot read the configuration: %w; run as its owner, or name another file with --config", err)
	}
	return fmt.Errorf("cannot read the configuration: %w", err)
}

func readFile(parser *textfile.YAMLParser, path string) (tree, error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, unreadable(err)
	}
	return parseFile(parser, path, text)
}

func parseFile(parser *textfile.YAMLParser, path string, text []byte) (tree, error) {
	documents, err := parser.Parse(path, text)
	if err != nil {
		return nil, err
	}
	// Several documents read as one, so that a key in two of them is caught.
	root := &yaml.Node{Kind: yaml.MappingNode}
	for _, document := range documents {
		if document.Kind != yaml.MappingNode {
			return nil, lineOf(path, document).errorf(`expected lines of "key: value", with a colon and a blank after each key`)
		}
		root.Content = append(root.Content, document.Content...)
	}
	given, err := entries(path, root, "<< takes key: value pairs")
	if err != nil {
		return nil, err
	}
	if len(given) > maxFileKeys {
		return nil, given[maxFileKeys].at.errorf("more than %d keys; is it the right file?", maxFileKeys)
	}
	layer := tree{}
	var faults []error
	for _, e := range given {
		if e.name == "apiVersion" {
			return nil, e.at.errorf("this is a Kubernetes object or a kubeconfig, not a Postern config file")
		}
		faults = append(faults, readEntry(layer, path, e))
	}
	return layer, joinFaults(faults)
}

func readEntry(layer tree, path string, e entry) (err error) {
	name, appends := strings.CutSuffix(e.name, "+")
	k, ours := keyByName[name]
	_, lacked := lacking[name]
	switch {
	case name == configFlag:
		return e.at.errorf("config: one file cannot name another; use drop-ins")
	case !ours && !lacked:
		return unknownKey(e)
	case name == policiesKey && appends:
		return e.at.errorf("policies+: leave the + out; the files' policies are always merged")
	case name == policiesKey:
		layer[name], err = readPolicies(path, e.value)
		return err
	case ours && appends && !k.isList():
		return e.at.errorf("%s: only a list can be appended to; leave the + out", e.name)
	}
	layer[e.name], err = readSetting(path, e)
	return err
}

func unknownKey(e entry) error {
	// What follows such a sign may be a secret.
	if cut := strings.IndexAny(e.name, "=:"); cut >= 0 {
		return e.at.errorf(`expected a colon and a blank after %s, as in "key: value"`, quote(e.name[:cut]))
	}
	return e.at.errorf("unknown key %s; did you mean %q?", quote(e.name), NearestKey(strings.TrimSuffix(e.name, "+")))
}

// readSetting keeps each scalar's text, so 0644 and a token such as 1e3 stay as typed.
func readSetting(path string, e entry) (setting, error) {
	items := []*yaml.Node{e.value}
	if e.value.Kind == yaml.SequenceNode {
		items = e.value.Content
	}
	s := setting{At: e.at}
	for _, item := range items {
		at := lineOf(path, item)
		item = resolve(item)
		switch {
		case item.Kind != yaml.ScalarNode:
			return s, at.errorf(`%s: expected plain values; check the indentation, write pairs as name=value, and quote a value that holds ": " or starts with [ or {`, e.name)
		case item.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(item.Tag, "!!"), item.Anchor != "" && item.Value == "":
			return s, at.errorf("%s: put quotes around a value that starts with ! or &", e.name)
		case strings.IndexAny(item.Value, "“”‘’„") == 0:
			return s, at.errorf(`%s: the value is in typographic quotes; use plain " or '`, e.name)
		case item.Style&yaml.LiteralStyle != 0:
			for line := range strings.Lines(item.Value) {
				s.add(line, at)
			}
		case !isNull(item):
			s.add(item.Value, at)
		}
	}
	return s, nil
}
