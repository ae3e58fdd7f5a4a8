package manifests

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	kubejson "k8s.io/apimachinery/pkg/util/json"

	"github.com/postern-project/postern/host/textfile"
)

const (
	maxFileSize = 8 << 20
	maxObjects  = 2000
)

var apiVersionForm = regexp.MustCompile(`^([a-z0-9][a-z0-9.-]*/)?[a-z0-9][a-z0-9-]*$`)

// An object is one of a file's, with the line at which its document starts.
type object struct {
	*unstructured.Unstructured

	line int
}

// A manifest is a file's content.
type manifest struct {
	// objects has namespaces and definitions first, since the others may need them.
	objects []object
	// hash is the same for files that differ only in comments, layout or encoding.
	hash string
}

// A document is one top-level value of a file, as JSON.
type document struct {
	json []byte
	line int
}

// parse reads decoded text. Its errors start with name:line, and quote no value, which might be a secret.
func parse(name string, text []byte) (manifest, error) {
	documents, isJSON := jsonDocuments(text)
	if !isJSON {
		var err error
		if documents, err = yamlDocuments(name, text); err != nil {
			return manifest{}, err
		}
	}
	var m manifest
	for _, d := range documents {
		var value any
		err := kubejson.Unmarshal(d.json, &value)
		if err == nil {
			err = m.add(value, d.line)
		}
		if err != nil {
			return manifest{}, fmt.Errorf("%s:%d: %w", name, d.line, err)
		}
	}
	slices.SortStableFunc(m.objects, func(a, b object) int { return cmp.Compare(a.stage(), b.stage()) })
	sum := sha256.New()
	for _, o := range m.objects {
		if err := json.NewEncoder(sum).Encode(o.Object); err != nil {
			return manifest{}, fmt.Errorf("%s:%d: %w", name, o.line, err)
		}
	}
	m.hash = hex.EncodeToString(sum.Sum(nil))
	return m, nil
}

// jsonDocuments takes what YAML would not: objects one after another, and all of JSON's escapes.
func jsonDocuments(text []byte) (documents []document, ok bool) {
	decoder, line := json.NewDecoder(bytes.NewReader(text)), 1
	for read := 0; len(documents) <= maxObjects; {
		rest := bytes.TrimLeft(text[read:], " \t\n")
		if len(rest) == 0 {
			break
		}
		var raw json.RawMessage
		if rest[0] != '{' || decoder.Decode(&raw) != nil {
			return nil, false
		}
		line += bytes.Count(text[read:len(text)-len(rest)], []byte("\n"))
		documents = append(documents, document{raw, line})
		line, read = line+bytes.Count(raw, []byte("\n")), int(decoder.InputOffset())
	}
	return documents, len(documents) <= maxObjects
}

func (m *manifest) add(value any, line int) error {
	fields, ok := value.(map[string]any)
	if !ok {
		return errors.New("this is no Kubernetes object, which has apiVersion, kind and metadata; put --- between objects")
	}
	o := object{&unstructured.Unstructured{Object: fields}, line}
	if items, listed := fields["items"]; listed && strings.HasSuffix(o.GetKind(), "List") {
		return m.addItems(o, items)
	}
	if len(m.objects) == maxObjects {
		return fmt.Errorf("more than %d objects; split the file", maxObjects)
	}
	m.objects = append(m.objects, o)
	if err := o.check(); err != nil {
		return err
	}
	// What kubectl get adds would make the API server refuse the object.
	for _, field := range []string{"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"} {
		unstructured.RemoveNestedField(fields, "metadata", field)
	}
	if o.GetAPIVersion() == "v1" && o.GetKind() == "Secret" {
		return o.encodeSecret()
	}
	return nil
}

func (m *manifest) addItems(list object, value any) error {
	items, ok := value.([]any)
	if !ok && value != nil {
		return errors.New("items is not a list")
	}
	for i, item := range items {
		// In a list of one kind, as the API server writes it, the items do not repeat that.
		if fields, ok := item.(map[string]any); ok && fields["kind"] == nil && fields["apiVersion"] == nil {
			fields["apiVersion"], fields["kind"] = list.GetAPIVersion(), strings.TrimSuffix(list.GetKind(), "List")
		}
		if err := m.add(item, list.line); err != nil {
			return fmt.Errorf("item %d: %w", i+1, err)
		}
	}
	return nil
}

func (o object) check() error {
	for _, field := range []string{"apiVersion", "kind", "metadata.name", "metadata.namespace"} {
		value, _, _ := unstructured.NestedFieldNoCopy(o.Object, strings.Split(field, ".")...)
		if _, isText := value.(string); !isText && value != nil {
			return fmt.Errorf("%s is not text; put quotes around it", field)
		}
		if (value == nil || value == "") && field != "metadata.namespace" {
			return fmt.Errorf("this object has no %s; if the file is no manifest, move it away or give it a %s file", field, skipSuffix)
		}
	}
	if !apiVersionForm.MatchString(o.GetAPIVersion()) {
		return errors.New("apiVersion is not like v1 or apps/v1")
	}
	_, err := o.textMap("metadata", "annotations")
	return err
}

// textMap returns the mapping itself, which is nil if there is none.
func (o object) textMap(field ...string) (map[string]any, error) {
	value, _, _ := unstructured.NestedFieldNoCopy(o.Object, field...)
	entries, ok := value.(map[string]any)
	if !ok && value != nil {
		return nil, fmt.Errorf("%s is not a mapping", strings.Join(field, "."))
	}
	for key, entry := range entries {
		if entry == nil {
			entries[key] = ""
		} else if _, ok := entry.(string); !ok {
			return nil, fmt.Errorf("in %s, the value of %q is not text; put quotes around it", strings.Join(field, "."), key)
		}
	}
	return entries, nil
}

// encodeSecret moves stringData to data, or a key that is taken out of the file would stay in
// the Secret. It also checks the values here, since the API server's refusal would quote them.
func (o object) encodeSecret() error {
	data, dataErr := o.textMap("data")
	plain, plainErr := o.textMap("stringData")
	if err := cmp.Or(dataErr, plainErr); err != nil {
		return err
	}
	for key, value := range data {
		if _, err := base64.StdEncoding.DecodeString(value.(string)); err != nil {
			return fmt.Errorf("in data, the value of %q is not base64; put plain text under stringData", key)
		}
	}
	if data == nil && len(plain) > 0 {
		data = map[string]any{}
		o.Object["data"] = data
	}
	for key, value := range plain {
		data[key] = base64.StdEncoding.EncodeToString([]byte(value.(string)))
	}
	delete(o.Object, "stringData")
	return nil
}

func (o object) stage() int {
	if kind := o.GetKind(); kind == "Namespace" || kind == "CustomResourceDefinition" {
		return 0
	}
	return 1
}

// load reads the file at full, which messages call name.
func load(full, name string) (manifest, error) {
	text, err := textfile.Read(full, maxFileSize)
	if err != nil {
		return manifest{}, err
	}
	// A failed download or a full disk leaves such a file, and it would delete everything.
	if len(bytes.TrimSpace(text)) == 0 {
		return manifest{}, fmt.Errorf("%s is empty, so nothing was changed; if its objects should be deleted, put a comment in it", name)
	}
	return parse(name, text)
}
