package apicache

import (
	"bytes"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

var (
	pods    = Key{Client: Kubelet, API: "/api/v1", Resource: "pods"}
	secrets = Key{Client: Kubelet, API: "/api/v1", Resource: "secrets", Namespace: "shop", Fields: "metadata.name=till"}
)

func pod(name string, version int) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, ResourceVersion: fmt.Sprint(version)}}
}

func open(dir, owner string) (*Store, *bytes.Buffer) {
	var log bytes.Buffer
	s := New(dir, slog.New(slog.NewTextHandler(&log, nil)))
	s.Open(owner)
	return s, &log
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestWhatIsReadBackFollowsFromTheListsAndEvents(t *testing.T) {
	random, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	s, _ := open(dir, "a")
	must(t, s.Put(pods, &corev1.PodList{}))
	want := map[string]string{}
	for version := 1; version < 300; version++ {
		p := pod(fmt.Sprint("pod", random.IntN(5)), version)
		switch want[p.Name] = p.ResourceVersion; random.IntN(8) {
		case 0:
			want = map[string]string{p.Name: p.ResourceVersion}
			must(t, s.Put(pods, &corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: p.ResourceVersion}, Items: []corev1.Pod{*p}}))
		case 1, 2:
			delete(want, p.Name)
			s.Apply(pods, watch.Deleted, p)
		default:
			s.Apply(pods, watch.Modified, p)
		}
		if version%20 == 0 {
			s.save(true)
			s, _ = open(dir, "a")
		}
		list, got, size := s.Get(pods).(*corev1.PodList), map[string]string{}, 0
		for _, item := range list.Items {
			got[item.Name], size = item.ResourceVersion, size+item.Size()
		}
		if !maps.Equal(got, want) || list.ResourceVersion != p.ResourceVersion || s.size != size {
			t.Fatalf("step %d: got %v at version %s and size %d, want %v and size %d", version, got, list.ResourceVersion, s.size, want, size)
		}
	}
}

func TestADamagedOrStaleFileIsSetAside(t *testing.T) {
	for name, c := range map[string]struct {
		owner  string
		damage func([]byte) []byte
	}{
		"empty":        {"a", func([]byte) []byte { return nil }},
		"cut short":    {"a", func(b []byte) []byte { return b[:len(b)-3] }},
		"a bit off":    {"a", func(b []byte) []byte { b[len(b)/2] ^= 1; return b }},
		"another node": {"b", func(b []byte) []byte { return b }},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			s, _ := open(dir, "a")
			must(t, s.Put(pods, &corev1.PodList{Items: []corev1.Pod{*pod("till", 1)}}))
			must(t, s.Put(secrets, &corev1.SecretList{}))
			s.save(true)
			path := filepath.Join(dir, pods.fileName())
			file, err := os.ReadFile(path)
			must(t, err)
			must(t, os.WriteFile(path, c.damage(file), 0o600))

			s, log := open(dir, c.owner)
			if s.Get(pods) != nil || (s.Get(secrets) != nil) != (c.owner == "a") || !strings.Contains(log.String(), "WARN") {
				t.Errorf("it holds %v, and logged %q", s.Keys(), log)
			}
			_, err = os.Stat(path + asideSuffix)
			must(t, err)
			s.RemoveSetAside()
			if left, _ := filepath.Glob(filepath.Join(dir, "*"+asideSuffix)); len(left) > 0 {
				t.Errorf("%v are left", left)
			}
		})
	}
}

func TestAnAnswerPastTheLimitIsLeftOutAndReported(t *testing.T) {
	s, _ := open(t.TempDir(), "a")
	must(t, s.Put(pods, &corev1.PodList{}))
	must(t, s.Put(secrets, &corev1.SecretList{}))
	s.Apply(secrets, watch.Added, &corev1.Secret{Data: map[string][]byte{"": make([]byte, MaxBytes)}})
	if _, err := s.Describe(); err == nil || s.Get(secrets) != nil || s.Get(pods) == nil {
		t.Errorf("it reports %v", err)
	}
	must(t, s.Put(secrets, &corev1.SecretList{}))
	_, err := s.Describe()
	must(t, err)
}

func TestAFailedWriteIsReportedAndRepeated(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cache")
	must(t, os.WriteFile(dir, nil, 0o600))
	s, _ := open(dir, "a")
	must(t, s.Put(pods, &corev1.PodList{}))
	s.save(true)
	if _, err := s.Describe(); err == nil {
		t.Error("no fault is reported")
	}
	must(t, os.Remove(dir))
	s.save(true)
	if again, _ := open(dir, "a"); again.Get(pods) == nil {
		t.Error("the list never reached the disk")
	}
}

func FuzzDecodeRecord(f *testing.F) {
	file, err := encodeRecord("a", pods, &corev1.PodList{Items: []corev1.Pod{*pod("till", 1)}})
	must(f, err)
	f.Add(file)
	f.Fuzz(func(t *testing.T, file []byte) {
		if _, e, err := decodeRecord(file, "a"); err == nil {
			_, err := e.answer()
			must(t, err)
		}
	})
}
