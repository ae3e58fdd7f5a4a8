package manifests

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	kubeyaml "k8s.io/apimachinery/pkg/util/yaml"
)

const configMap = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n"

func names(m manifest) string {
	var all []string
	for _, o := range m.objects {
		all = append(all, fmt.Sprint(o.ref(), ":", o.line))
	}
	return strings.Join(all, ", ")
}

func TestEveryFormOfFileGivesItsObjects(t *testing.T) {
	const asJSON = `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"k": "\ud83d\ude00\/"}}`
	for text, want := range map[string]string{
		"# nothing\n": "",
		"---\n# a comment\n---\n" + configMap + "  namespace: x\n---\n":                                      "ConfigMap x/a:4",
		configMap + "---\n{apiVersion: v1, kind: Namespace, metadata: {name: b}}\n":                          "Namespace b:6, ConfigMap a:1",
		configMap + "  labels:\n    app: a\n    app: a\n":                                                    "ConfigMap a:1",
		"\n" + asJSON + "\n\n\t" + asJSON:                                                                    "ConfigMap a:2, ConfigMap a:4",
		`{"apiVersion": "v1", "kind": "List", "items": [` + asJSON + `]}`:                                    "ConfigMap a:1",
		"{apiVersion: v1, kind: SecretList, items: [{metadata: {name: s}}]}":                                 "Secret s:1",
		"{apiVersion: v1, kind: List, items: []}":                                                            "",
		"{apiVersion: a.example/v1, kind: AllowList, metadata: {name: l}, spec: {items: [1]}}":               "AllowList l:1",
		"apiVersion: v1\nkind: Pod\nmetadata:\n  <<: {name: p}\n  annotations:\n  creationTimestamp: null\n": "Pod p:1",
	} {
		if m, err := parse("f", []byte(text)); err != nil || names(m) != want {
			t.Errorf("%q gives %q, %v; want %q", text, names(m), err, want)
		}
	}
}

func TestValuesMeanWhatTheyDoToKubectl(t *testing.T) {
	for _, value := range []string{
		"yes", "No", "off", `"yes"`, "!!str on", "[y, n]", "0644", "0x1F", "1e3", "1.10", "1_000", "9007199254740993", "12:30", "~",
		"2026-01-02", "2026-01-02T03:04:05Z", "{80: http, 1.5: x}", "|\n  yes\n", ">-\n  a\n\n    b\n  c\n", "[&a {k: on}, {<<: *a, j: 1}]", "!!binary aGk=",
	} {
		text := []byte(configMap + "spec: " + value + "\n")
		var want map[string]any
		if err := kubeyaml.Unmarshal(text, &want); err != nil {
			t.Fatal(err)
		}
		if m, err := parse("f", text); err != nil {
			t.Errorf("%s: %v", value, err)
		} else if got := m.objects[0].Object["spec"]; !reflect.DeepEqual(got, want["spec"]) {
			t.Errorf("%s is %#v, and to kubectl %#v", value, got, want["spec"])
		}
	}
}

func TestAFaultNamesItsLineAndNoValue(t *testing.T) {
	const secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\n"
	for text, want := range map[string]string{
		configMap + "---\nreplicas: 3\n":                            "f:6: this object has no apiVersion",
		configMap + "---\nkind: Pod\napiVersion: v1\n":              "f:6: this object has no metadata.name",
		configMap + configMap:                                       `f:7: the key "metadata" is also on line 4`,
		configMap + "  namespace: 2024\n":                           "f:1: metadata.namespace is not text",
		configMap + "  namespace: no\n":                             "f:1: metadata.namespace is not text",
		configMap + "  annotations: {scrape: true}\n":               `the value of "scrape" is not text`,
		configMap + "data:\n\tk: v\n":                               "f:6: indented with a tab",
		configMap + "data: {{ .Values.data }}\n":                    "f:5: a key is not plain text; if this is a template",
		configMap + "spec: !!int hunter2\n":                         "f:1: this document has what JSON cannot hold",
		configMap + "spec: &a [*a]\n":                               "f:5: this alias",
		"- " + `{apiVersion: v1, kind: Pod, metadata: {name: p}}`:   "f:1: this is no Kubernetes object",
		"{apiVersion: ../v1, kind: Pod, metadata: {name: p}}":       "apiVersion is not like",
		"{apiVersion: v1, kind: List, items: [{kind: Pod}]}":        "f:1: item 1: this object has no apiVersion",
		"{\n\"kind\": \"Pod\"\n\"apiVersion\": \"v1\"}":             "not valid YAML",
		secret + "data: {k: hunter2}\n":                             `the value of "k" is not base64`,
		secret + "stringData: {k: [hunter2]}\n":                     `the value of "k" is not text`,
		strings.Repeat(configMap+"---\n", maxObjects+1):             "more than 2000 objects",
		strings.Repeat(`{"kind":"List","items":[]}`, maxObjects+10): "not valid YAML",
	} {
		if _, err := parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.200q: got %v, want %q", text, err, want)
		}
	}
}

func TestAnExportedSecretCanBeApplied(t *testing.T) {
	m, err := parse("f", []byte(`{apiVersion: v1, kind: Secret, metadata: {name: s, uid: u, resourceVersion: "7"}, data: {a: YQ==, b: YQ==}, stringData: {b: b}}`))
	if err != nil {
		t.Fatal(err)
	}
	const want = `{"apiVersion":"v1","data":{"a":"YQ==","b":"Yg=="},"kind":"Secret","metadata":{"name":"s"}}`
	if got, _ := json.Marshal(m.objects[0].Object); string(got) != want {
		t.Errorf("got %s", got)
	}
}

func TestAFileAsPeopleSaveIt(t *testing.T) {
	read := func(content string) (manifest, error) {
		path := filepath.Join(t.TempDir(), "f.yaml")
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		return load(path, "f.yaml")
	}
	const clean = configMap + "data:\n  script: |\n    a\n    b\n"
	want, _ := read(clean)
	for _, content := range []string{
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00",
		"# a comment\n---\n" + clean + "...\n",
	} {
		if got, err := read(content); err != nil || got.hash != want.hash {
			t.Errorf("%q reads as %v, %v", content, got.objects, err)
		}
	}
	if other, _ := read(configMap); other.hash == want.hash {
		t.Error("the hash does not follow the content")
	}
	for content, want := range map[string]string{"": "is empty", "\ufeff\r\n": "is empty", strings.Repeat("#", maxFileSize+1): "larger than the limit"} {
		if _, err := read(content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %q", content, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		configMap + "data: &a {k: yes, k: yes}\nspec: {<<: *a}\n---\n" + configMap,
		`{"apiVersion":"v1","kind":"SecretList","items":[{"metadata":{"name":"s"},"stringData":{"k":"v"}}]} {}`,
	} {
		f.Add([]byte(seed))
	}
	placed := regexp.MustCompile(`^f:\d+: `)
	f.Fuzz(func(t *testing.T, text []byte) {
		m, err := parse("f", text)
		if err != nil {
			if !placed.MatchString(err.Error()) {
				t.Fatalf("no line in: %v", err)
			}
			return
		}
		var again []byte
		for _, o := range m.objects {
			if r := o.ref(); r.Name == "" || r.Kind == "" || r.APIVersion == "" {
				t.Fatalf("admitted %v", o.Object)
			}
			written, _ := json.Marshal(o.DeepCopy().Object)
			again = append(again, written...)
		}
		if second, err := parse("f", again); err != nil || len(second.objects) != len(m.objects) {
			t.Fatalf("%s reads as %v, %v", again, second.objects, err)
		}
	})
}
