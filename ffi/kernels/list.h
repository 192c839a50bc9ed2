// A list of types, by which a generated `Problem` describes its operands and results.

#pragma once

#include "arch/types.h"

namespace ck {

namespace detail {

template <int K, class... Items>
struct ItemAt;
template <int K, class First, class... Rest>
struct ItemAt<K, First, Rest...> : ItemAt<K - 1, Rest...> {};
template <class First, class... Rest>
struct ItemAt<0, First, Rest...> {
  using Type = First;
};

}  // namespace detail

template <class... Items>
struct List {
  template <int K>
  using At = typename detail::ItemAt<K, Items...>::Type;

  template <template <class> class Storage>
  using Each = Tuple<Storage<Items>...>;

  // Calls `body(Index<k>{}, Item{})` for each item, in order.
  template <class Body>
  static CK_DEVICE void for_each(Body&& body) {
    if constexpr (sizeof...(Items) > 0) {
      static_for<sizeof...(Items)>([&](auto k) { body(k, At<decltype(k)::value>{}); });
    }
  }
};

}  // namespace ck
