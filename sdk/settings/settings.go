// Package settings gives a policy typed settings. It is apart from package sdk
// because encoding/json doubles the size of a module.
package settings

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/postern-project/postern/sdk"
)

// Register is [sdk.Register] for a policy with settings. They are decoded into
// an S by its json tags, and build checks them and makes the policy. An unknown
// key, a value of the wrong type or an error from build refuses the settings.
func Register[S any](build func(S) (sdk.Policy, error)) {
	sdk.RegisterFactory(func(settingsJSON []byte) (sdk.Policy, error) {
		s, err := Decode[S](settingsJSON)
		if err != nil {
			return nil, err
		}
		return build(s)
	})
}

// Decode reads settings as [Register] does. Its errors speak of YAML, which is
// what the operator wrote.
func Decode[S any](settingsJSON []byte) (S, error) {
	var s S
	decoder := json.NewDecoder(bytes.NewReader(settingsJSON))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&s)
	if err == nil {
		return s, nil
	}
	var mismatch *json.UnmarshalTypeError
	if errors.As(err, &mismatch) && mismatch.Field != "" {
		return s, fmt.Errorf("%s: expected %s, found %s", mismatch.Field, describe(mismatch.Type), mismatch.Value)
	}
	if key, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return s, errors.New("unknown setting " + key)
	}
	return s, err
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Slice, reflect.Array:
		return "a list"
	case reflect.Map, reflect.Struct:
		return "key: value pairs"
	case reflect.String:
		return "text (in quotes, if it looks like anything else)"
	case reflect.Bool:
		return "true or false"
	default:
		return "a number that fits " + t.Kind().String()
	}
}
