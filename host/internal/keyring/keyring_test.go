package keyring

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

// Commands begin and are cut short at random, while a Secret is written at each step.
func TestNoOrderOfCommandsDropsAKeyThatIsInUse(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var ring Ring
	inUse, finished := map[string]bool{}, 0
	for step := range 5000 {
		was, key := ring, Key{Name: fmt.Sprint("key-", step)}
		switch random.IntN(6) {
		case 0:
			ring = ring.Enable(key)
		case 1:
			ring = ring.Disable()
		case 2:
			var err error
			if ring, err = ring.Rotate(key); errors.Is(err, ErrDisabled) != (was.Active == "" && was.Stage != Prepare) {
				t.Fatalf("rotating %+v: %v", was, err)
			}
		case 3:
			ring = ring.Activate()
		default:
			if ring.Stage == Reencrypt {
				clear(inUse)
				finished++
			}
			ring = ring.Finish()
		}
		if _, known := was.Key(ring.Active); ring.Active != "" && !known {
			t.Fatalf("%s writes before the servers could load it", ring.Active)
		}
		if ring.Active != was.Active && ring.Change == was.Change && was.Stage != Prepare {
			t.Fatalf("%+v became %+v unnoticed", was, ring)
		}
		inUse[ring.Active] = true
		for name := range inUse {
			if _, held := ring.Key(name); name != "" && !held {
				t.Fatalf("%s was dropped from %+v", name, was)
			}
		}
		if !ring.Unfinished() && (len(ring.Keys) > 1 || ring.Active == "" && len(ring.Keys) > 0) {
			t.Fatalf("%+v keeps a former key", ring)
		}
	}
	if finished < 100 {
		t.Fatalf("only %d changes were finished", finished)
	}
}

func TestTheActiveKeyComesFirstAndTheClearIsAlwaysRead(t *testing.T) {
	a, b := NewKey("aescbc", time.Now()), NewKey("secretbox", time.Now())
	prepared, _ := Encrypted(a).Rotate(b)
	for want, ring := range map[string]Ring{
		"identity":                  {},
		"identity aescbc":           Ring{}.Enable(a),
		"aescbc secretbox identity": prepared,
		"secretbox aescbc identity": prepared.Activate(),
		"secretbox identity":        prepared.Activate().Finish(),
		"identity aescbc secretbox": prepared.Disable(),
	} {
		var got []string
		for line := range strings.Lines(string(ring.Config())) {
			if provider, ok := strings.CutPrefix(line, "  - "); ok {
				got = append(got, strings.Split(provider, ":")[0])
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
	if active := prepared.Activate(); !active.Covers(active.Finish()) || prepared.Covers(active) || Encrypted(a).Covers(prepared) {
		t.Error("only the drop of a key may go without a reload")
	}
}

func FuzzKeyOf(f *testing.F) {
	f.Add([]byte("k8s:enc:aescbc:v1:key-1:\x00:\x01"))
	f.Add([]byte("k8s:enc:aescbc:v1::"))
	f.Add([]byte("k8s\x00plain"))
	f.Fuzz(func(t *testing.T, stored []byte) {
		if name := KeyOf(stored); (name != "") != bytes.HasPrefix(stored, []byte("k8s:enc:")) || strings.Contains(name, ":") {
			t.Fatalf("%q is taken to be under %q", stored, name)
		}
	})
}
